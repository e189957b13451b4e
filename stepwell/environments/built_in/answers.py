"""Finds the final answer in a reply, however much text stands before and after it."""

import re
from typing import Any

Marked = tuple[int, str]
"""A marked answer's offset and text, so that `max` gives the last."""

_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|[{}]")
_EMPTY = re.compile(r"\s*\}")
_STATED = re.compile(r"(?i)(?:\banswer(?:\s+is\b:?|\**\s*:)|^####(?=.*\s*\Z))([\s*]*)([^\n]+)", re.MULTILINE)
_LIST_ITEM = re.compile(r"\d+[.)][ *]+[^\W\d]")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")


def enclosed(text: str) -> list[Marked]:
    """The last `<answer>` tag and the last `\\boxed{}`, as far as there are any."""
    found = []
    end = text.rfind("</answer>")
    if end > 0 and (start := text.rfind("<answer>", 0, end)) >= 0:
        found.append((start, text[start + len("<answer>") : end].strip()))
    return found + _last_box(text)


def stated(text: str) -> str | None:
    """The rest of the line after the last "Answer:" or its like. None if that only heads a list of steps."""
    gap, line = (_STATED.findall(text) or [("", "")])[-1]
    return None if "\n" in gap and _LIST_ITEM.match(line) else line or None


def final_answer(text: str) -> str | None:
    """What the last tag or box holds; failing that, the rest of the line after the last "Answer:" or its like."""
    given = max(marked)[1] if (marked := enclosed(text)) else stated(text)
    return given and _TEXT_COMMAND.sub(r"\1", given)


def accepted(answer: Any) -> list[str]:
    """A row's true answer, or each of a list."""
    return [str(each) for each in (answer if isinstance(answer, list) else [answer])]


def _last_box(text: str) -> list[Marked]:
    """Finds the last box in one pass, since a looping model may open thousands of boxes and close none."""
    last: tuple[int, int, int] | None = None
    unclosed: list[re.Match[str]] = []
    for brace in _BRACE.finditer(text):
        if brace[0] != "}":
            unclosed.append(brace)
        elif unclosed and (box := unclosed.pop())[0] != "{" and not _EMPTY.match(text, box.end()):
            last = max(last or (0, 0, 0), (box.start(), box.end(), brace.start()))
    return [(last[0], text[last[1] : last[2]].strip())] if last else []
