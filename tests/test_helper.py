"""The C helper's view of the protocol, against the Python that defines it."""

import subprocess

from kerntrace import protocol, ring_layout
from kerntrace.common.files import PACKAGE_DIR
from kerntrace.recording.format import ACTIVITY, ActivityKind
from kerntrace.recording.launch_log import SIZES
from kerntrace.sampling import gate


def test_protocol_h_agrees():
    expected = {
        "RING_ALIGNMENT": ring_layout.MAX_RING_BYTES,
        "sizeof(struct link)": ring_layout.LINK.size,
        "offsetof(struct link, first_kernel_id)": ring_layout.LINK.size - 4,
        "sizeof(struct grant)": protocol.GRANT.size,
        "offsetof(struct grant, first_kernel_id)": protocol.GRANT.size - 4,
        "sizeof(struct feed_header)": protocol.FEED_HEADER.size,
        "MAX_KERNEL_ID": ring_layout.MAX_KERNEL_ID,
        "TURN_AT": ring_layout.TURN_AT,
        "NO_SMS": ring_layout.NO_SMS,
        "SIFTED": gate.SIFTED,
        "GATE_SIZES": SIZES,
        "TICKET_SHIFT": gate.TICKET_SHIFT,
        "sizeof(struct gate)": gate.GATE_BYTES,
        "offsetof(struct gate, rows)": gate.GATE_HEAD.itemsize,
        **{
            f"offsetof(struct {struct}, {name})": at
            for struct, kind in {"gate": gate.GATE_HEAD, "gate_row": gate.GATE_ROW}.items()
            for name, (_, at) in kind.fields.items()
        },
        "sizeof(struct row)": ACTIVITY.itemsize,
        **{f"offsetof(struct row, {name})": at for name, (_, at) in ACTIVITY.fields.items()},
        **{f"FEED_{each.name}": each.value for each in protocol.Feed},
        **{
            f"ROW_{each.name}": each.value
            for each in ActivityKind
            if each not in (ActivityKind.STREAM_RANGE, ActivityKind.HOST_RANGE)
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
