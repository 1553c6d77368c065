"""A PTX reader: it finds the functions and their statements, and where each stands in the text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from kerntrace.common.units import format_size
from kerntrace.errors import InstrumentError

_NAME = r"[A-Za-z_$%][\w$]*"
_STRING = r'"(?:[^"\\\n]|\\.)*"'
# All that can stand between statements. These directives end with no semicolon.
_BETWEEN = re.compile(
    rf"""\s*(?:
        (?P<comment>//[^\r\n]*|/\*[\s\S]*?\*/)
      | (?P<open>\{{) | (?P<close>\}})
      | \.loc\s+(?P<loc_file>\d{{1,9}})\s+(?P<loc_line>\d{{1,9}})\s+(?P<loc_column>\d{{1,9}})
        (?P<loc_more>(?:[ \t]*(?:,|//[^\r\n@]*@\[)[^\r\n]*)?)
      | \.file\s+(?P<file_number>\d{{1,9}})\s+(?P<file_name>{_STRING})(?:\s*,\s*\d+)*
      | \.version\s+\d+\.\d+
      | \.target\s+(?P<target>\w+)(?:\s*,\s*\w+)*
      | (?P<address_size>\.address_size\s+\d+)
      | (?P<label>{_NAME})\s*:(?!:)
      | (?P<statement>(?=\S))
    )""",
    re.VERBOSE,
)
_DELIMITER = re.compile(rf"[;{{]|{_STRING}|//[^\n]*|/\*[\s\S]*?(?:\*/|\Z)")
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*[\s\S]*?\*/")
_INSTRUCTION = re.compile(rf"(?:@\s*(!?)\s*({_NAME})\s+)?([\w.:]*)\s*(.*)", re.DOTALL)
_HEADER = re.compile(
    rf"(?:\.\w+\s+)*?\.(entry|func)\b\s*(?:\.attribute\s*\((?:[^()]|\([^()]*\))*\)\s*)?"
    rf"(?:\([^()]*\)\s*)?({_NAME})"
)
# NVVM names the line that a line was inlined at. Triton gives the whole chain in a comment.
_INLINED_AT = re.compile(r"inlined_at\s+(\d{1,9})\s+(\d{1,9})\s+(\d{1,9})")
_CALLED_AT = re.compile(r"@\[ ([^\[\]]*?):(\d{1,9})(?::(\d{1,9}))?(?= [@\]])")
MAX_PTX_BYTES = 256 << 20
MAX_NESTING = 1000  # of braces, and of inlined functions
_BLOCK_LIMIT = re.compile(r"\.(?:maxntid|reqntid)\s+(\d{1,4}(?:\s*,\s*\d{1,4}){0,2})")


class StatementKind(Enum):
    INSTRUCTION = auto()
    DIRECTIVE = auto()
    LABEL = auto()
    COMMENT = auto()


class Frame(NamedTuple):
    file: int | str  # its number, or its name without the folder
    line: int
    column: int


class Statement(NamedTuple):
    part: StatementKind
    start: int
    end: int
    text: str  # an instruction's operands, a label's name, or a whole comment or directive
    opcode: str = ""  # with its modifiers, as in `mul.ftz.f32`
    guard: str = ""  # as in `%p1` or `!%p1`
    loc: tuple[int, int] = (0, 0)  # the file number and line that it came from
    callers: tuple[Frame, ...] = ()  # where that was inlined, from the inside out
    scope: tuple[int, ...] = ()  # where the braces around it open, within its function
    table_loc: tuple[int, int] = (0, 0)  # the last .loc, which the cubin's line table will have

    @property
    def operation(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def operands(self) -> list[str]:
        return [operand.strip() for operand in self.text.split(",")]


@dataclass
class Function:
    name: str
    is_kernel: bool
    header: str
    open_brace: int
    close_brace: int = 0
    statements: list[Statement] = field(default_factory=list)

    @property
    def instructions(self) -> Iterator[Statement]:
        return (each for each in self.statements if each.part is StatementKind.INSTRUCTION)

    @property
    def block_limit(self) -> int | None:
        """The most threads per block that the kernel declares, as `__launch_bounds__` does."""
        match = _BLOCK_LIMIT.search(self.header)
        if not match:
            return None
        threads = 1
        for extent in match[1].split(","):
            threads *= int(extent)
        return threads

    @property
    def has_fixed_block(self) -> bool:
        return ".reqntid" in self.header


@dataclass
class Module:
    text: str
    target: str = ""
    header_end: int = 0  # the first place where a variable may be declared
    files: dict[int, str] = field(default_factory=dict)  # as C string literals
    directives: list[str] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)

    @property
    def kernels(self) -> list[Function]:
        return [function for function in self.functions if function.is_kernel]


class Edit(NamedTuple):
    """Replaces `text[start:end]`. Edits at one place apply in the order given."""

    start: int
    end: int
    text: str


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    pieces, done = [], 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        pieces += [text[done : edit.start], edit.text]
        done = edit.end
    return "".join([*pieces, text[done:]])


def read_ptx(text: str) -> Module:
    if len(text) > MAX_PTX_BYTES:
        raise InstrumentError(
            f"the PTX has {format_size(len(text))} and the limit is {format_size(MAX_PTX_BYTES)}; "
            "split the module"
        )
    module = Module(text)
    function: Function | None = None
    position, lines = 0, _Lines()
    scope: tuple[int, ...] = ()
    while match := _BETWEEN.match(text, position):
        found, position = match.lastgroup or "", match.end()
        if found == "loc_more":
            frame = Frame(*map(int, match.group("loc_file", "loc_line", "loc_column")))
            lines.move_to(frame, match[found])
        elif found == "file_name":
            module.files[int(match["file_number"])] = match[found]
        elif found == "target":
            module.target = match[found]
        elif found == "address_size" and match[found].split()[1] == "64":
            module.header_end = position
        elif function is None:
            if found == "statement":
                function, position = _read_declaration(module, position)
                lines = _Lines()
            elif found in ("open", "close", "label"):
                raise _malformed(text, match.start(found), "this belongs inside a function")
        elif found == "statement":
            statement = _read_statement(text, position, lines, scope)
            function.statements.append(statement)
            position = statement.end
        elif found in ("comment", "label"):
            part = StatementKind.COMMENT if found == "comment" else StatementKind.LABEL
            start = match.start(found)
            statement = Statement(part, start, position, match[found], loc=lines.loc, scope=scope)
            function.statements.append(statement)
            lines.see_comment(match[found])
        elif found == "open":
            scope += (position,)
            if len(scope) > MAX_NESTING:
                raise _malformed(text, position, f"braces nest more than {MAX_NESTING:,} deep")
        elif found == "close" and scope:
            scope = scope[:-1]
        elif found == "close":
            function.close_brace, function = position - 1, None
    if function is not None:
        raise _malformed(text, function.open_brace, f"{function.name} has no closing brace")
    if not module.target or not module.header_end:
        raise InstrumentError("this is not 64-bit PTX: it needs .target and .address_size 64")
    return module


class _Lines:
    """Follows a function's .loc directives, to say where each statement came from.

    Within inline assembly, recent LLVM counts on by one for each of the assembly's own lines. That
    names source lines which have nothing to do with it, so the .loc from before it holds.
    """

    def __init__(self) -> None:
        self.loc = self.table_loc = 0, 0
        self.callers: tuple[Frame, ...] = ()
        self._callers_of: dict[Frame, tuple[Frame, ...]] = {}
        self._is_in_assembly = False

    def see_comment(self, text: str) -> None:
        if text in ("// begin inline asm", "// end inline asm"):
            self._is_in_assembly = "begin" in text

    def move_to(self, frame: Frame, remark: str) -> None:
        self.table_loc = int(frame.file), frame.line
        if self._is_in_assembly:
            return
        if match := _INLINED_AT.search(remark):
            caller = Frame(*map(int, match.groups()))
            self.callers = (caller, *self._callers_of.get(caller, ()))[:MAX_NESTING]
        else:
            chain = _CALLED_AT.findall(remark) if remark else ()
            self.callers = tuple(Frame(file, int(line), int(at or 0)) for file, line, at in chain)
        self.loc, self._callers_of[frame] = self.table_loc, self.callers


def _read_declaration(module: Module, start: int) -> tuple[Function | None, int]:
    """Read one statement outside any function. Return the function that it opens, if any."""
    text = module.text
    end = _find_delimiter(text, start, ";{")
    head = _without_comments(text[start:end])
    if header := _HEADER.match(head):
        # A kernel's own .pragma stands before its body, semicolon and all.
        while text[end] == ";" and re.search(r'\.pragma\s[^;]*"\s*$', head):
            end = _find_delimiter(text, end + 1, ";{")
            head = _without_comments(text[start:end])
        if text[end] == ";":
            return None, end + 1
        module.functions.append(Function(header[2], header[1] == "entry", head, end))
        return module.functions[-1], end + 1
    if head.startswith(".section"):
        end = text.find("}", end)
        if end < 0:
            raise _malformed(text, start, "this section has no closing brace")
    else:
        end = _find_delimiter(text, end, ";")
        module.directives.append(head.strip())
    return None, end + 1


def _read_statement(text: str, start: int, lines: _Lines, scope: tuple[int, ...]) -> Statement:
    end = _find_delimiter(text, start, ";")
    body = _without_comments(text[start:end]).strip()
    match = _INSTRUCTION.match(body)
    if body.startswith(".") or not match:
        return Statement(StatementKind.DIRECTIVE, start, end + 1, body)
    negated, predicate, opcode, operands = match.groups("")
    guard, place = negated + predicate, (lines.loc, lines.callers, scope, lines.table_loc)
    return Statement(StatementKind.INSTRUCTION, start, end + 1, operands, opcode, guard, *place)


def _find_delimiter(text: str, start: int, wanted: str) -> int:
    for match in _DELIMITER.finditer(text, start):
        if match[0] in wanted:
            return match.start()
    raise _malformed(text, start, "this statement never ends")


def _without_comments(text: str) -> str:
    return _COMMENT.sub(lambda match: match[1] or " ", text) if "/" in text else text


def _malformed(text: str, position: int, problem: str) -> InstrumentError:
    line = text.count("\n", 0, position) + 1
    return InstrumentError(f"cannot read line {line} of the PTX: {problem}")
