"""What `lint-imports` cannot check."""

import ast
from collections import Counter

from kerntrace.common.files import PACKAGE_DIR

MARKER_MODULES = {"cute.py", "numba.py", "tilelang.py", "triton.py"}


def test_few_modules_lie_outside_the_folders():
    assert len({file.name for file in PACKAGE_DIR.glob("*.py")} - MARKER_MODULES) <= 6


def test_a_name_stands_for_one_class():
    names = Counter(
        node.name.lstrip("_")
        for file in PACKAGE_DIR.rglob("*.py")
        if file.parent != PACKAGE_DIR or file.name not in MARKER_MODULES
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []
