"""Keeps fused multiply-adds fused.

A probe between a multiply and its add can stop the compiler from fusing them, and the unfused
pair rounds twice. Rather than predict what the compiler will do, this counts what it did on each
source line of both builds, and compares.
"""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from kerntrace.common.text import decode
from kerntrace.compiler.ptx import probes
from kerntrace.compiler.ptx.markers import unquote
from kerntrace.compiler.ptx.reader import Edit, Function, Module, Statement
from kerntrace.compiler.ptx.waits import kind_of_wait

Line = tuple[str, int]
Census = dict[Line, Counter[str]]  # how often each line multiplies, adds, or does both at once

_FLOAT = r"(?:b?f16(?:x2)?|f32(?:x2)?|f64)"
_ARITHMETIC = re.compile(rf"(mul|add|sub|fma|mad)(?:\.\w+)*\.{_FLOAT}")
# With a rounding mode, ptxas must leave an instruction as it is.
_FUSABLE = re.compile(rf"(mul|add|sub)((?:\.ftz)?(?:\.sat)?\.{_FLOAT})")
_MOVES = ("mov", "neg", "abs", "selp", "cvt")
_HOLDERS = {
    "f16": "b16",
    "bf16": "b16",
    "f16x2": "b32",
    "bf16x2": "b32",
    "f32": "f32",
    "f64": "f64",
}
_REGISTER = re.compile(r"[%A-Za-z_$][\w$]*")
_MACHINE = re.compile(
    r'//## File "(?P<file>.*?)", line (?P<line>\d+)'
    r"|\*/\s+(?:@\S+ )?U?[FDH](?P<operation>FMA|ADD|MUL)2?\b(?P<rest>[^;]*);"
    r"|^(?P<library>\$__(?:internal|cuda)\S*):",
    re.MULTILINE,
)


def _line(module: Module, statement: Statement) -> Line:
    number, line = statement.table_loc
    return os.path.basename(decode(unquote(module.files.get(number, "")))), line


def count_ptx(module: Module) -> Census:
    census: Census = defaultdict(Counter)
    for function in module.functions:
        for statement in function.instructions:
            if match := _ARITHMETIC.fullmatch(statement.opcode):
                operation = {"sub": "add", "mad": "fma"}.get(match[1], match[1])
                census[_line(module, statement)][operation] += 1
    return census


def count_machine_code(listing: str) -> Census:
    census: Census = defaultdict(Counter)
    for section in listing.split(".section"):
        line: Line = ("", 0)
        for match in _MACHINE.finditer(section):
            if match["library"]:
                break  # division and the like, which ptxas appends under whichever line came last
            if match["file"]:
                line = os.path.basename(match["file"]), int(match["line"])
            elif "-RZ" not in match["rest"]:  # that is a move, a negation or a conversion
                census[line][match["operation"].lower()] += 1
    return census


def changed_lines(untraced: Census, traced: Census, undecided: set[Line]) -> list[Line]:
    """The lines that fuse differently. Shares are compared, since unrolling may differ too."""
    changed = []
    all_before, all_after = (sum(each.values(), Counter[str]()) for each in (untraced, traced))
    for line, before in untraced.items():
        after = traced.get(line, Counter())
        fuses_another_share = before["fma"] * after["add"] != after["fma"] * before["add"]
        # ptxas sometimes credits an add, or a fused one, to a neighbouring line.
        is_only_moved = any(
            all_before[moved] == all_after[moved] and before[other] == after[other]
            for moved, other in (("add", "fma"), ("fma", "add"))
        )
        kinds = ("mul",) if is_only_moved else ("mul", "fma")
        has_vanished = any(before[kind] and not after[kind] for kind in kinds)
        if has_vanished or (line in undecided and fuses_another_share and not is_only_moved):
            changed.append(line)
    return sorted(changed)


def undecided_lines(module: Module) -> set[Line]:
    """The lines on which an add may take a product, so that ptxas could still fuse the two."""
    every_add, undecided, product_escapes = set(), set(), False
    for function in module.functions:
        products = _products(function)
        for statement in function.instructions:
            fusable = _FUSABLE.fullmatch(statement.opcode)
            is_add = bool(fusable) and statement.operation != "mul"
            if is_add or statement.opcode.startswith(("st.param", "st.local")):
                takes_product = products.intersection(_REGISTER.findall(_sides(statement)[1]))
                if is_add:
                    every_add.add(_line(module, statement))
                    undecided |= {_line(module, statement)} if takes_product else set()
                else:
                    product_escapes |= bool(takes_product)
    return every_add if product_escapes else undecided


def _sides(statement: Statement) -> list[str]:
    """An instruction's result and its inputs."""
    return re.split(r",(?![^{]*\})|$", statement.text, maxsplit=1)


def _products(function: Function) -> set[str]:
    """The registers that can hold a fusable product, directly or after being moved."""
    copies: dict[str, list[str]] = defaultdict(list)
    waiting, products = [], set()
    for statement in function.instructions:
        if statement.operation == "mul" and _FUSABLE.fullmatch(statement.opcode):
            waiting.append(statement.operands[0])
        elif statement.operation in _MOVES:
            results, inputs = map(_REGISTER.findall, _sides(statement))
            for register in inputs:
                copies[register] += results
    while waiting:
        products.add(register := waiting.pop())
        waiting += copies.pop(register, [])
    return products


def fuse_again(module: Module, lines: list[Line]) -> list[Edit]:
    """Spell out the fused operation for each add on these lines that takes a product."""
    return [
        edit for function in module.functions for edit in _fuse_function(module, function, lines)
    ]


def _fuse_function(module: Module, function: Function, lines: list[Line]) -> Iterator[Edit]:
    written = Counter(statement.operands[0] for statement in function.instructions)
    products: dict[str, tuple[Statement, str]] = {}
    last_marker = 0
    for number, add in enumerate(function.statements):
        if add.text.startswith("// kerntrace") or kind_of_wait(add):
            last_marker = add.start
        match = _FUSABLE.fullmatch(add.opcode)
        if not match or add.guard or ".sat" in match[2] or "f32x2" in match[2]:
            continue
        if match[1] == "mul":
            if written[add.operands[0]] == 1:
                products[add.operands[0]] = add, match[2]
            continue
        if len(add.operands) != 3 or _line(module, add) not in lines:
            continue
        result, *terms = add.operands
        candidates = [
            side
            for side, term in enumerate(terms)
            if term in products
            and products[term][1] == match[2]
            and products[term][0].start < last_marker
        ]
        if len(candidates) != 1:
            continue
        (side,) = candidates
        multiply = products[terms[side]][0]
        holder = _HOLDERS[match[2].rpartition(".")[2]]
        names = {"n": number, "type": holder, "modifiers": match[2]}
        code = ""
        if match[1] == "sub":
            code = probes.sequence("negate", which="a" if side else "c", **names)
        _, a, b = multiply.operands
        for position, text in (
            (function.open_brace + 1, probes.sequence("declare_factors", **names)),
            (multiply.start, probes.sequence("save_factors", a=a, b=b, **names)),
            (add.start, probes.sequence("load_factors", c=terms[1 - side], **names) + code),
            (add.end, probes.sequence("fuse", result=result, **names)),
        ):
            yield Edit(position, position, probes.fenced(text))
