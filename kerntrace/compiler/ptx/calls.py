"""Which of a PTX module's functions may call which."""

from __future__ import annotations

import re

from kerntrace.compiler.ptx.reader import Module, Statement

_CALLEE = re.compile(r"(?:\([^()]*\)\s*,\s*)?([\w$%]+)")


class CallGraph:
    def __init__(self, module: Module) -> None:
        aliases = (re.findall(r"[\w$]+", d) for d in module.directives if d.startswith(".alias"))
        self._aliases = {words[1]: words[-1] for words in aliases if len(words) == 3}
        self._helpers = {each.name for each in module.functions if not each.is_kernel}
        self.edges = {
            (function.name, callee)
            for function in module.functions
            for statement in function.instructions
            if statement.operation == "call"
            for callee in self.callees(statement)
        }

    def with_callers(self, functions: set[str]) -> set[str]:
        return reach(functions, {(to, by) for by, to in self.edges})

    def callees(self, call: Statement) -> set[str]:
        match = _CALLEE.match(call.text)
        callee = str(match[1]) if match else ""
        # Only a call through a pointer ends with a prototype or a list of targets.
        if callee.startswith("%") or ("," in call.text and not call.text.endswith((")", callee))):
            return self._helpers
        return {self._aliases.get(callee, callee)}


def reach(start: set[str], links: set[tuple[str, str]]) -> set[str]:
    reached = set(start)
    while more := {end for origin, end in links if origin in reached} - reached:
        reached |= more
    return reached
