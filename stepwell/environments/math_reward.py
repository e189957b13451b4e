"""The built-in `math` reward."""

import re
import threading
from fractions import Fraction

from math_verify import parse, verify
from math_verify.errors import TimeoutException

from stepwell.environments.built_in.answers import enclosed

_TIMEOUT_S = 5
_NUMBER = re.compile(r"(-?)\\?\$?(-?(?:\d{1,3}(?:,\d{3})+|\d{1,100})(?:\.\d{1,100})?)\.?")
_HASHES = re.compile(r"####\s*([^\n]+)")


def math(completion: str, answer: str) -> float | None:
    """1 if the reply's final answer equals the true one, else 0. None if the grader can't tell."""
    truth = _marked_answer(answer) or answer.strip()
    given = _marked_answer(completion)
    if given == truth:
        return 1.0
    if given and (a := _number(given)) is not None and (b := _number(truth)) is not None:
        return float(a == b)
    # math-verify times out by a signal, which only the main thread can receive.
    timeout = _TIMEOUT_S if threading.current_thread() is threading.main_thread() else None
    try:
        gold = _parse_answer(truth, timeout)
        if not gold:
            return None
        guess = _parse_answer(given, timeout) if given else _parse(completion, timeout)
        return float(verify(gold, guess, timeout_seconds=timeout, raise_on_error=True))
    except (TimeoutException, Exception):  # sympy raises all kinds on strange expressions
        return None


def _marked_answer(text: str) -> str | None:
    """What the last `\\boxed{}`, `<answer>` tag or `####` holds. A Markdown heading is not a marker."""
    marked = [
        (match.start(), match[1].strip())
        for match in _HASHES.finditer(text)
        if _number(match[1].strip()) is not None or not text[match.end() :].strip()
    ]
    marked += enclosed(text)
    return max(marked)[1] if marked else None


def _number(text: str) -> Fraction | None:
    match = _NUMBER.fullmatch(text)
    return Fraction(match[2].replace(",", "")) * (-1 if match[1] else 1) if match else None


def _parse_answer(text: str, timeout: int | None) -> list[object]:
    """A bare answer is LaTeX, unless it has words: "72 clips" is 72, not a product of letters."""
    if (number := _number(text)) is not None:
        text = str(number) if number.denominator == 1 else text.replace(",", "")
    is_prose = "$" in text or re.search(r"(?<![\\A-Za-z{])[A-Za-z]{3,}", text)
    return (_parse(text, timeout) if is_prose else []) or _parse(f"\\boxed{{{text}}}", timeout)


def _parse(text: str, timeout: int | None) -> list[object]:
    return list(parse(text, parsing_timeout=timeout, raise_on_error=True))
