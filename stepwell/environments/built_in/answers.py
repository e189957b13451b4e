"""Finds the final answer in a reply, however much text stands before and after it."""

import re

Marked = tuple[int, str]
"""Where it starts, and what it holds. The greatest is the last."""

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_STATED = re.compile(r"(?i)(?:\banswer(?:\s+is\b:?|\**\s*:)|^####(?=.*\s*\Z))[\s*]*([^\n]+)", re.MULTILINE)
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")


def enclosed(text: str) -> list[Marked]:
    """The last `<answer>` tag and the last `\\boxed{}`, as far as there are any."""
    found = []
    end = text.rfind("</answer>")
    if end > 0 and (start := text.rfind("<answer>", 0, end)) >= 0:
        found.append((start, text[start + len("<answer>") : end].strip()))
    for match in reversed(list(_BOX.finditer(text))):
        if content := _braced(text, match.end()):
            found.append((match.start(), content))
            break
    return found


def final_answer(text: str) -> str | None:
    """What the last tag or box holds; failing that, the rest of the line after the last "Answer:" or its like."""
    marked = enclosed(text) or [(match.start(), match[1]) for match in _STATED.finditer(text)]
    return _TEXT_COMMAND.sub(r"\1", max(marked)[1]) if marked else None


def _braced(text: str, start: int) -> str | None:
    depth = 1
    for index in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[index], 0)
        if depth == 0:
            return text[start:index].strip()
    return None
