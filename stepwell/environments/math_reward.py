"""The built-in `math` reward."""

import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import product
from typing import Any

from math_verify import parse, verify
from math_verify.errors import TimeoutException
from math_verify.utils import timeout as time_limit
from pydantic import PrivateAttr

from stepwell.environments.built_in import latex
from stepwell.environments.built_in.answers import accepted, enclosed, stated
from stepwell.environments.built_in.numbers import DecimalMark, Number, read_number
from stepwell.environments.built_in.numeric_answers import ReadsNumbers
from stepwell.environments.built_in.reasoning import without_reasoning
from stepwell.environments.cells import BadRow, parse_cell
from stepwell.environments.rows import Row
from stepwell.errors import BadInput

_TIMEOUT_S = 5
_SMALL = Decimal("1e-3")
_HASHES = re.compile(r"####\s*([^\n]+)")
_SENTENCE_END = re.compile(r"(?<=\.)(?<!^[A-E]\.)(?<!\.[eg]\.)\s|(?<=!)\s+(?=[A-Z])")
_STEPS = re.compile(r"(?i)\banswer(?: is)?[:* ]{0,9}\n\s{0,9}1[.)] (?=[ *]*[a-z])")
"""math-verify would take the number of the first step for the answer."""
_WORD = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{3,}|\bis\b")
_LIST_OF_TEXTS = re.compile(r"""\s*\[\s*["'].*["']\s*\]\s*""", re.DOTALL)
_IN_BRACKETS = re.compile(r"\((?!\d+,\d+\))[^-]+\)")
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mrz|mai|okt|dez)"
_DAMAGED = {
    re.compile(r"#[A-Z/0]+[!?A]|#{3,}|NaN|nan|<NA>"): "stands for an error or a missing value",
    re.compile(rf"\d\d?(?:-|\. ){_MONTH}(?:-\d+)?|{_MONTH}-\d+"): "is a date, as a spreadsheet makes of 1/2",
    re.compile(r"-?\d[.,]\d{5}E\+(?:1[1-9]|[2-9]\d)"): "is a long number whose last digits a spreadsheet has dropped",
}


class Math(ReadsNumbers):
    """The `math` reward, with its checks of the dataset's answers."""

    _in_brackets: dict[str, Row] = PrivateAttr(default_factory=dict)
    _not_accounting: set[str] = PrivateAttr(default_factory=set)
    """The files that have a minus sign or an expression, so that (5) in them is 5."""

    def __call__(self, completion: str, answer: Any, reply_prefix: str = "") -> float | None:
        return math(reply_prefix + completion, answer, self.decimal_mark)

    def check_row(self, row: Row, source: str, system_prompt: str | None = None) -> None:
        where, truth = f"{source}, line {row.line}: the answer {row.answer!r:.60}", str(row.answer).strip()
        if isinstance(row.answer, dict) or row.answer == []:
            raise BadInput(f"{where} is no text, number or list of them. Name one with data.answer_key=COLUMN.KEY.")
        for pattern, problem in _DAMAGED.items():
            if pattern.fullmatch(truth):
                raise BadInput(f"{where} {problem}. Type it again in a cell formatted as text, or in \\boxed{{}}.")
        if _IN_BRACKETS.fullmatch(truth) and read_number(truth[1:-1]):
            self._in_brackets.setdefault(source, row)
        elif source not in self._not_accounting and not ((number := read_number(truth)) and number.value >= 0):
            self._not_accounting.add(source)
        super().check_row(row, source)

    def check_rows_together(self) -> None:
        for source, row in self._in_brackets.items():
            if source not in self._not_accounting:
                raise BadInput(
                    f"{source}, line {row.line}: the answer {row.answer!r:.60} is ambiguous: in a column of numbers, "
                    "brackets may mean a negative one. Write a minus sign, or a space after the comma of a pair."
                )
        super().check_rows_together()


def math(completion: str, answer: Any, decimal_mark: DecimalMark = None) -> float | None:
    """1 if the reply's final answer equals the true one or one of a list, else 0. None if the grader can't tell."""
    if isinstance(answer, str) and _LIST_OF_TEXTS.fullmatch(answer):  # as a table holds a list
        with suppress(BadRow):
            answer = [answer, *parse_cell(answer)]
    reply, score = without_reasoning(completion), 0.0 if answer != [] else None
    for truth in accepted(answer):
        if (found := _grade(reply, without_reasoning(truth) or truth.strip(), decimal_mark)) == 1:
            return 1.0
        score = None if found is None else score
    return score


def _grade(reply: str, solution: str, decimal_mark: DecimalMark) -> float | None:
    is_a_number = read_number(solution, decimal_mark) and not solution.endswith("$")
    truth, given = solution if is_a_number else _final_answer(solution) or solution, _final_answer(reply)
    if truth and truth in (given, reply):
        return 1.0
    true_number = read_number(truth, decimal_mark)
    has_comma = decimal_mark == "," or (true_number and true_number.marks == ",")
    number = read_number(given or "", None if has_comma else ".")  # or else the reply 2,5 is two numbers
    if given and true_number and number and true_number.unit in ("", "%") and number.unit in ("", "%"):
        if true_number._replace(unit="").is_written_as(re.sub(r"\\?%", "", given), decimal_mark):
            return 1.0
        if true_number.unit == number.unit and not (true_number.may_be_an_expression or number.may_be_an_expression):
            return 0.0
    # math-verify times out by a signal, which only the main thread can receive.
    timeout = _TIMEOUT_S if threading.current_thread() is threading.main_thread() else None
    try:
        golds = [gold for text in _interpretations(truth, true_number) if (gold := _parse_answer(text, timeout))]
        if not golds:
            return None
        if given:
            may_exclaim = given.endswith("!") and given[:-1].isdecimal() and not enclosed(reply)
            texts = _interpretations(given, number) + [given[:-1]] * may_exclaim
            guesses = [_parse_answer(text, timeout) for text in texts]
        else:
            guesses = [_parse(latex.delimited(text), timeout) for text in latex.spellings(_STEPS.sub("", reply))]
        return float(any(_are_equal(gold, guess, timeout) for gold, guess in product(golds, guesses)))
    except (TimeoutException, Exception):  # sympy raises all kinds on strange expressions
        return None


def _final_answer(text: str) -> str | None:
    """What the last `\\boxed{}`, `<answer>` tag or `####` holds; or else the expression after the last "Answer:".

    A Markdown heading is not a marker.
    """
    end = len(text.rstrip())
    marked = [
        (match.start(), match[1].strip())
        for match in _HASHES.finditer(text)
        if match.end() >= end or ((number := read_number(match[1])) and not number.unit)
    ]
    if marked := marked + enclosed(text):
        return max(marked)[1]
    line = stated(text)
    return latex.as_expression(_SENTENCE_END.split(line, maxsplit=1)[0] if line else text)


def _interpretations(text: str, number: Number | None) -> list[str]:
    if number is None:
        return latex.spellings(text)
    value = number.value
    top, bottom = value.as_integer_ratio()
    digits = str(top) if bottom == 1 else f"\\frac{{{top}}}{{{bottom}}}" if abs(value) < _SMALL else f"{value:f}"
    own = f"{digits}\\%" if number.unit == "%" else f"{digits} {number.unit}".strip()
    return [*latex.spellings(own), *(latex.spellings(text)[-1:] if number.may_be_an_expression else [])]


def _parse_answer(text: str, timeout: int | None) -> list[Any]:
    """A bare answer is LaTeX, unless it has words: "72 clips" is 72, not a product of letters."""
    expression = latex.as_expression(text)
    is_prose = expression is None and ("$" in text or _WORD.search(text))
    found = _parse(latex.delimited(text), timeout) if is_prose else []
    return found or _parse(f"\\boxed{{{expression or text}}}", timeout)


def _parse(text: str, timeout: int | None) -> list[Any]:
    return list(parse(text, parsing_timeout=timeout, raise_on_error=True))


def _are_equal(gold: list[Any], guess: list[Any], timeout: int | None) -> bool:
    """math-verify rounds to 6 decimals and drops differences below 1e-15, so to it all small numbers are equal."""
    if not verify(gold, guess, timeout_seconds=timeout, raise_on_error=True):
        return False
    magnitudes = time_limit(timeout)(lambda: [size for each in gold + guess for size in _magnitudes(each)])()
    if (smallest := min(magnitudes, default=1)) >= _SMALL:
        return True
    zeros = -Decimal(smallest).adjusted()
    return bool(verify(gold, guess, 5 + zeros, 15 + min(zeros, 5000), timeout_seconds=timeout, raise_on_error=True))


def _magnitudes(expression: Any) -> Iterator[Decimal]:
    """The absolute values of an expression's numeric terms and coefficients, except 0."""
    if getattr(expression, "is_number", False):
        if (size := abs(expression.doit().evalf())).is_Float and size:
            yield Decimal(str(size))
        if not expression.is_Add:
            return
    for part in list(expression) if getattr(expression, "is_Matrix", False) else getattr(expression, "args", ()):
        yield from _magnitudes(part)
