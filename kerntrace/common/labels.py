"""Short labels for kernels, whose names can run to thousands of characters."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

INDUCTOR_FILE = f"c{'[a-z2-7]' * 51}.py"  # a shell pattern for one that is named by its hash

_SHORT, _LONGEST_WORD = 40, 160
_NOISE = re.compile(r"\(anonymous namespace\)::|::(?=\{lambda|operator\()|\boperator(?=\()")
_TOKEN = re.compile(r"[<>(){}]|[\w.$]+(?:::)?")
# These say what a kernel works on, and not what it does.
_DATA = re.compile(
    r"\d\w*|true|false|const|(un)?signed|void|bool|char|short|int|long|float|double|__half2?"
    r"|__nv_\w+|B?Float\d+\w*|Half|complex|\w*(?:half|float\d+)_t|[Aa]rray|tuple|pair|C"
)


class _Word(NamedTuple):
    text: str
    depth: int  # in template arguments


def short_labels(names: Sequence[str]) -> list[str]:
    """Give each name a label of its own, such as `elementwise_kernel<MulFunctor>`."""
    groups: dict[str, list[int]] = defaultdict(list)
    words = [list(_words(name)) if len(name) > _SHORT else [] for name in names]
    labels = [_label(name, own) for name, own in zip(names, words, strict=True)]
    for index, label in enumerate(labels):
        groups[label].append(index)
    for group in (each for each in groups.values() if len(each) > 1):
        shared = set.intersection(*({word.text for word in words[index]} for index in group))
        for index in group:
            rare = (each.text for each in words[index] if each.text not in shared)
            labels[index] = _label(names[index], words[index], next(rare, ""))
    return list(_numbered(labels))


def _words(name: str) -> Iterator[_Word]:
    """Leave out namespaces, lambdas and parameters."""
    depth = enclosed = 0
    for token in _TOKEN.findall(_NOISE.sub(" ", name)):
        depth += (token == "<") - (token == ">")
        enclosed += (token in "({") - (token in ")}")
        if not enclosed and token[-1] not in "<>)}:":
            yield _Word(token, depth)


def _label(name: str, words: list[_Word], also: str = "") -> str:
    outer = [each.text for each in words if not each.depth]
    if not outer or ("<" not in name and "::" not in name):
        return _cut(name)
    telling = [each for each in words if each.depth > 0 and not _DATA.fullmatch(each.text)]
    deepest = max(telling, key=lambda each: each.depth).text if telling else ""
    inner = ", ".join(_cut(each) for each in (deepest, also) if each)
    return f"{_cut(outer[-1])}<{inner or '...'}>" if "<" in name else _cut(outer[-1])


def _cut(word: str) -> str:
    return word if len(word) <= _LONGEST_WORD else f"{word[: _LONGEST_WORD - 3]}..."


def _numbered(labels: list[str]) -> Iterator[str]:
    counts, taken = Counter(labels), set(labels)
    numbers: Counter[str] = Counter()
    for label in labels:
        own = label
        while counts[label] > 1 and own in taken:
            numbers[label] += 1
            own = f"{label} #{numbers[label]}"
        taken.add(own)
        yield own
