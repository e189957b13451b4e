"""A row's values as text, and back: tables hold lists and maps as text, and prompts show them as text."""

import ast
import json
import re
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

_MAX_PYTHON_TOKENS = 200_000
"""Python's parser takes about a kilobyte for each."""
_TOKEN = re.compile(
    r"""[ub]?'(?:[^'\\]++|\\.)*+'|[ub]?"(?:[^"\\]++|\\.)*+"|array\(|,\s*dtype=[^)]*|[\w.+-]+|\S""", re.DOTALL
)


class TypedNumber(float):
    """A JSON number that remembers its spelling, so that the answer 1.50 does not become 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text


class BadRow(Exception):
    """Its catcher adds the file and line, which would be costly to spell out for every row."""


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if type(value) is int:
        return str(value)
    return value.text if isinstance(value, TypedNumber) else json.dumps(value, ensure_ascii=False)


def parsed(cell: str) -> Any:
    """A list or map that a table holds as text: JSON, or Python's and NumPy's spellings as pandas writes them."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell, parse_float=TypedNumber)
    try:
        return ast.literal_eval(_without_numpy(cell))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadRow(f"{cell!r:.60} starts like JSON, but is not valid JSON.") from None


def _without_numpy(cell: str) -> str:
    """NumPy writes no commas, and Python would read ['a' 'b'] as ['ab']."""
    tokens = ["("]
    for match in _TOKEN.finditer(cell):
        if len(tokens) > _MAX_PYTHON_TOKENS or match[0] in "'\"":  # or a quote that is never closed
            raise ValueError(cell)
        if "dtype=" not in match[0] or match[0][0] != ",":
            token = "(" if match[0] == "array(" else match[0]
            tokens += [","] * (tokens[-1] not in "([{,:" and token not in ")]},:") + [token]
    return "".join(tokens[1:])


def lettered(choices: Any) -> str:
    """One line for each, as "A. text". Text that holds no list is taken to be written out already."""
    if isinstance(choices, str) and re.fullmatch(r"""\s*(\[\s*u?["'{\d-].*\]|\{\s*["'].*\})\s*""", choices, re.DOTALL):
        with suppress(BadRow):
            choices = parsed(choices)
    if isinstance(choices, dict):
        by_name = [choices[key] for key in sorted(choices) if choices[key] is not None]
        is_lettered = all(re.fullmatch("[A-Za-z]", str(key)) for key in choices)
        choices = choices["text"] if isinstance(choices.get("text"), list) else by_name if is_lettered else choices
    if not isinstance(choices, list | tuple):
        return as_text(choices)
    if len(choices) > len(ascii_uppercase):
        raise BadRow(f"has {len(choices)} choices, too many to letter. Leave :lettered out of the template.")
    texts = [as_text(each.get("text", each) if isinstance(each, dict) else each) for each in choices]
    own = [re.match(rf"\(?{letter}(\)\s*|[.:]\s+)", text) for letter, text in zip(ascii_uppercase, texts, strict=False)]
    if len(texts) > 1 and all(own):
        texts = [mark.string[mark.end() :] for mark in own if mark]
    return "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, texts, strict=False))
