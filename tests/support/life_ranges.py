"""nvdisasm's own account of which registers each instruction reads and writes, and which live."""

import re
from typing import NamedTuple

from kerntrace.compiler import tools
from kerntrace.compiler.sass.operands import registers

_FILES = {"GPR": "R", "PRED": "P", "UGPR": "UR", "UPRED": "UP"}


class Marks(NamedTuple):
    reads: int
    writes: int
    live: int  # before the instruction


def life_ranges(cubin):
    """For each function, the marks of each instruction."""
    text = tools.disassemble(cubin, ("--print-life-ranges", "--life-range-mode", "narrow"))
    _, *parts = re.split(r'\.section\s+\.text\.([^,]+),"ax"', text)
    return {name: _table(part) for name, part in zip(parts[::2], parts[1::2], strict=True)}


def _table(text):
    lines = [line.rpartition("// ") for line in text.splitlines() if "// |" in line]
    titles, *digits = (row for code, _, row in lines if not code.strip())
    digits = digits[: next(at for at, row in enumerate(digits) if "#" in row) + 1]
    columns = {}
    for title in re.finditer(r"(?<=\|) *(\w+) *(?=\|)", titles):
        for column in range(*title.span()):
            number = "".join(row[column] for row in digits).strip()
            if number.isdecimal():
                columns[column] = registers(_FILES[title[1]], int(number), 1)

    def marked(row, marks):
        return sum(bit for column, bit in columns.items() if row[column] in marks)

    rows = (row for code, _, row in lines if re.match(r"\s+/\*[0-9a-f]{4,}\*/", code))
    return [Marks(marked(row, "vx"), marked(row, "^x"), marked(row, "vx:")) for row in rows]
