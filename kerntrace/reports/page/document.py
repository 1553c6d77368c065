"""Puts the data, the scripts and the style into one HTML file that can load nothing else."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kerntrace import __version__
from kerntrace.common.units import escaped

_HERE = Path(__file__).parent
_SCRIPTS = "parts", "perfetto", "picture", "listing", "kernel", "ranking", "page"
_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>kerntrace report</title>
<style>{style}</style>
<body>
<noscript>This kerntrace report needs JavaScript. Save it, and open it in a browser.</noscript>
<script type="application/json" id="data">{data}</script>
<script>{script}</script>
"""


def as_html(recordings: Sequence[dict[str, Any]]) -> bytes:
    style = (_HERE / "page.css").read_text("utf-8")
    script = "\n".join((_HERE / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; base-uri 'none'; form-action 'none'; style-src {_allow(style)}; "
        f"script-src {_allow(script)}; require-trusted-types-for 'script'"
    )
    fields = {"version": __version__, "recordings": _visible(recordings)}
    # With no "<" in it, no name can end the element or begin a comment.
    data = json.dumps(fields, separators=(",", ":")).replace("<", r"\u003c")
    return _TEMPLATE.format(policy=policy, style=style, script=script, data=data).encode()


def _allow(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _visible(value: Any) -> Any:
    """Spell out the characters that would hide text or turn it round, as the terminal does."""
    if isinstance(value, str):
        return escaped(value)
    if isinstance(value, dict):
        return {_visible(key): _visible(each) for key, each in value.items()}
    return list(map(_visible, value)) if isinstance(value, list | tuple) else value
