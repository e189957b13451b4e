"""The built-in rewards that compare text."""

import re
from typing import Any

from stepwell.environments.built_in.answers import accepted, final_answer
from stepwell.environments.built_in.base import BuiltIn
from stepwell.environments.built_in.numbers import DecimalMark, read_number
from stepwell.environments.built_in.numeric_answers import ReadsNumbers
from stepwell.environments.built_in.reasoning import OPENING, TAG, left_open, own_words, without_reasoning
from stepwell.environments.rows import Row

_SENTENCE_END = re.compile(r"(?<=[.!])\s")
# 007 and 3.10 may be codes or versions, so only another spelling of a true answer makes it a number.
_AS_TYPED = re.compile(r"-?[0-9]+(?:\.(?!0+$)[0-9]{1,11})?\.?")
_THINK_THEN_ANSWER = r"(?s)<think>((?!</?think>).)*</think>\s*<answer>((?!</?answer>).)*</answer>"


class ExactMatch(ReadsNumbers):
    """1 if the final answer, or else the whole reply or its last line, is the true answer or one of a list."""

    ignore_case: bool = True

    def __call__(self, completion: str, answer: Any, reply_prefix: str = "") -> float:
        own = own_words(completion, reply_prefix)
        if (marked := final_answer(without_reasoning(reply_prefix + completion))) is None:
            given = [own, own.rpartition("\n")[2], without_reasoning(reply_prefix + completion)]
        else:
            given = [own, marked, _SENTENCE_END.split(marked)[0]]
        return float(_is_right(given, answer, self.ignore_case, self.decimal_mark))


class Regex(ReadsNumbers):
    """1 if the first group of the last match is the true answer. Without a group, 1 if there is a match."""

    pattern: re.Pattern[str]
    ignore_case: bool = True

    @property
    def needs(self) -> list[str]:
        return ["answer"] if self.pattern.groups else []

    def check_row(self, row: Row, source: str, system_prompt: str | None = None) -> None:
        if self.pattern.groups:
            super().check_row(row, source)

    def __call__(self, completion: str, answer: Any = None, reply_prefix: str = "") -> float:
        pattern = re.compile(self.pattern.pattern, self.pattern.flags | (re.IGNORECASE if self.ignore_case else 0))
        turn = reply_prefix + completion
        if not pattern.groups:  # a match within the prefix alone is not the model's
            spans_both = any(match.end() > len(reply_prefix) for match in pattern.finditer(turn))
            return float(spans_both or bool(pattern.search(completion)))
        texts = [completion, turn]
        if TAG.search(turn) and not TAG.search(pattern.pattern.replace("\\", "")):
            texts = [own_words(completion, reply_prefix), without_reasoning(turn)]
        matches = list(pattern.finditer(texts[0])) or list(pattern.finditer(texts[1]))
        return float(bool(matches) and _is_right([matches[-1][1] or ""], answer, self.ignore_case, self.decimal_mark))


class Format(BuiltIn):
    """1 if the whole reply matches, apart from white space around it, with or without what the prompt began."""

    pattern: re.Pattern[str] = re.compile(_THINK_THEN_ANSWER)

    def __call__(self, completion: str, reply_prefix: str = "") -> float:
        opened = left_open(reply_prefix)
        opens_again = opened and OPENING.match(completion.lstrip())
        starts = {reply_prefix, opened} if opens_again else {reply_prefix, opened, ""}
        return float(any(self.pattern.fullmatch((start + completion).strip()) for start in starts))


def environment(environment_reward: float | None) -> float | None:
    """The sum of the rewards that `env.environment` gave during the episode, or the number that an agent returned."""
    return environment_reward


def plain(text: str, ignore_case: bool = True) -> str:
    """Normalises text for comparison: collapses spacing, and drops bold type and a final full stop."""
    text = " ".join(text.split())
    text = text.removesuffix(".").strip("*") or text
    return text.casefold() if ignore_case else text


def _is_right(given: list[str], answer: Any, ignore_case: bool, decimal_mark: DecimalMark) -> bool:
    texts = {plain(text, ignore_case) for text in given}
    for each in accepted(answer):
        visible = without_reasoning(each) or each
        truth = plain(final_answer(visible) or visible, ignore_case)
        is_as_typed = _AS_TYPED.fullmatch(truth) and decimal_mark != ","
        number = None if is_as_typed else read_number(truth, decimal_mark)
        if truth in texts or (number and any(number.is_written_as(text, decimal_mark) for text in texts)):
            return True
    return False
