"""The C helper's view of the protocol, against the Python that defines it."""

import subprocess

from kerntrace import protocol, ring_layout
from kerntrace.common.files import PACKAGE_DIR
from kerntrace.recording.format import ACTIVITY, ActivityKind


def test_protocol_h_agrees():
    expected = {
        "RING_ALIGNMENT": ring_layout.MAX_RING_BYTES,
        "sizeof(struct link)": ring_layout.LINK.size,
        "offsetof(struct link, first_kernel_id)": ring_layout.LINK.size - 4,
        "sizeof(struct grant)": protocol.GRANT.size,
        "offsetof(struct grant, first_kernel_id)": protocol.GRANT.size - 4,
        "sizeof(struct feed_header)": protocol.FEED_HEADER.size,
        "sizeof(struct row)": ACTIVITY.itemsize,
        **{f"offsetof(struct row, {name})": at for name, (_, at) in ACTIVITY.fields.items()},
        **{f"FEED_{each.name}": each.value for each in protocol.Feed},
        **{
            f"ROW_{name}": ActivityKind[name].value for name in ("KERNEL", "COPY", "MEMSET", "CALL")
        },
    }
    checks = "".join(
        f'_Static_assert({name} == {value}, "");\n' for name, value in expected.items()
    )
    command = [
        "cc",
        "-fsyntax-only",
        "-xc",
        "-include",
        PACKAGE_DIR / "client/helper/protocol.h",
        "-",
    ]
    done = subprocess.run(command, input=checks, text=True, capture_output=True)
    assert (done.returncode, done.stderr) == (0, "")
