"""Runs NVIDIA's tools once for each input. Many tests start from the same kernels.

kerntrace's own code still runs every time. The answers last for one pytest run, across its workers.
"""

import hashlib
import os
import pickle

from kerntrace.common.files import replace_atomically
from kerntrace.compiler import tools


def remember_tools(patch, folder):
    """Not for tests that change a header between two builds: only the arguments make the key."""
    for owner, name in (
        (tools, "compile_to_ptx"),
        (tools, "disassemble"),
        (tools, "disassemble_sm90"),
        (tools.Ptxas, "assemble"),
    ):
        patch.setattr(owner, name, _remembered(getattr(owner, name), folder))


def _remembered(tool, folder):
    def call(*arguments, **keywords):
        question = repr((arguments, keywords, os.environ.get("KERNTRACE_NVDISASM")))
        file = folder / hashlib.sha256(question.encode()).hexdigest()
        if not file.exists():
            answer = tool(*arguments, **keywords)
            with replace_atomically(file) as out:
                pickle.dump(answer, out)
        return pickle.loads(file.read_bytes())

    return call
