"""Markdown for the UIs, in which what a model or a dataset wrote stays text."""

import re
from collections.abc import Sequence


def fenced(text: str) -> str:
    """A code block whose fence is longer than any run of backticks inside it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [map(_cell, header), ["---"] * len(header), *(map(_cell, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: object) -> str:
    text = "" if value is None else f"{value:.4g}" if isinstance(value, float) else " ".join(str(value).split())
    return re.sub(r"[^\w .,%=+-]|_", lambda match: f"&#{ord(match[0])};", text)
