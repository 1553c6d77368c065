"""Runs the C loops over records under AddressSanitizer and UndefinedBehaviorSanitizer.

python -m tests.fuzz             the kept inputs and the decoder's tests, with cc
python -m tests.fuzz SECONDS     libFuzzer, with clang. What it finds goes to found/, to be kept
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from kerntrace.common.native_build import compiler_arguments

HERE = Path(__file__).parent
SANITIZED = "-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
TESTS = "decoder", "decoder_properties", "streaming", "index", "packing", "drain", "choosing"


def build(compiler, output, *arguments):
    sources = [each for each in compiler_arguments() if each != "-flto"]
    subprocess.run([compiler, *SANITIZED, *arguments, *sources, "-o", output], check=True)
    return output


def kept_inputs(folder):
    """corpus.tar.xz is a few that reach much of the code, as `-merge=1` chooses them."""
    with tarfile.open(HERE / "corpus.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def check(folder):
    replay = build("cc", folder / "replay", "-DREPLAY", HERE / "records.c")
    inputs = [*kept_inputs(folder / "corpus").iterdir(), *(HERE / "found").iterdir()]
    subprocess.run([replay, *inputs], check=True)
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    variables = {
        "KERNTRACE_TESTED_LIBRARY": str(build("cc", folder / "records.so", "-shared", "-fPIC")),
        # Python is not built for the sanitizer, whose runtime must come before the C++ one.
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0:max_malloc_fill_size=65536:allocator_may_return_null=1",
    }
    tests = [f"tests/test_{name}.py" for name in TESTS]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-n",
        "auto",
        "--capture=sys",
        "-m",
        "not unsanitized",
        *tests,
    ]
    return subprocess.call(command, env=os.environ | variables)


def fuzz(folder, seconds):
    fuzzer = build("clang", folder / "fuzzer", "-fsanitize=fuzzer", HERE / "records.c")
    options = "-max_len=3000", f"-max_total_time={seconds}", f"-artifact_prefix={HERE}/found/"
    return subprocess.call([fuzzer, *options, kept_inputs(folder / "corpus")])


with tempfile.TemporaryDirectory() as name:
    sys.exit(fuzz(Path(name), int(sys.argv[1])) if sys.argv[1:] else check(Path(name)))
