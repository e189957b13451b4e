"""The built-in rewards that compare text."""

import re
from string import ascii_uppercase
from typing import Any

from stepwell.environments.built_in.answers import final_answer
from stepwell.environments.built_in.base import BuiltIn

_SENTENCE_END = re.compile(r"(?<=[.!])\s")
_ONLY_A_LETTER = re.compile(r"(?i)\W*(?:(?:option|choice)\W+)?([a-z])\W*")
# A letter that a word follows is "A cat" or "I think", unless that word begins a reason. A list is no choice.
_LEADING_LETTER = re.compile(
    r"\W*(?:(?i:option|choice)\W+)?([A-Z])"
    r"(?:[*$]*[).:,\]\n](?!\W*(?:or\W+|and\W+)?[A-Z][).,]*(?:[).,]|$))|\s+(?:[-(]|(?:because|since|as|is)\b))"
)
_THINK_THEN_ANSWER = r"(?s)<think>((?!</?think>).)*</think>\s*<answer>((?!</?answer>).)*</answer>"


class ExactMatch(BuiltIn):
    """1 if the final answer, or else the whole reply or its last line, is the true answer or one of a list."""

    ignore_case: bool = True

    def __call__(self, completion: str, answer: Any) -> float:
        if (marked := final_answer(completion)) is None:
            given = [completion, completion.strip().rpartition("\n")[2]]
        else:
            given = [completion, marked, _SENTENCE_END.split(marked)[0]]
        return float(any(_is_right(text, answer, self.ignore_case) for text in given))


class Regex(BuiltIn):
    """1 if the first group of the last match is the true answer. Without a group, 1 if there is a match."""

    pattern: re.Pattern[str]
    ignore_case: bool = True

    @property
    def needs(self) -> list[str]:
        return ["answer"] if self.pattern.groups else []

    def __call__(self, completion: str, answer: Any = None) -> float:
        flags = self.pattern.flags | (re.IGNORECASE if self.ignore_case else 0)
        matches = list(re.finditer(self.pattern.pattern, completion, flags))
        if not matches or not self.pattern.groups:
            return float(bool(matches))
        return float(_is_right(matches[-1][1] or "", answer, self.ignore_case))


class Format(BuiltIn):
    """1 if the whole reply matches, apart from white space around it."""

    pattern: re.Pattern[str] = re.compile(_THINK_THEN_ANSWER)

    def __call__(self, completion: str) -> float:
        return float(bool(self.pattern.fullmatch(completion.strip())))


def multiple_choice(completion: str, answer: Any, choices: Any = None) -> float:
    """1 if the reply chooses the true letter. With a list `choices`, `answer` may be an index from 0, or an entry."""
    entries = [_plain(str(choice), True) for choice in choices] if isinstance(choices, list) else []
    truth = str(answer).strip()
    is_index = truth.isdecimal() and int(truth) < len(entries)
    if not (letter := ascii_uppercase[int(truth)] if is_index else _choice(truth, entries)):
        raise ValueError(f"the answer {truth!r:.80} is not a letter, nor an index or an entry of a column `choices`")
    last_line = completion.strip().rpartition("\n")[2]
    given = final_answer(completion) or (last_line if _ONLY_A_LETTER.fullmatch(last_line) else completion)
    return float(_choice(given, entries) == letter)


def environment(environment_reward: float) -> float:
    """What `env.environment` gave over the conversation."""
    return environment_reward


def _choice(text: str, entries: list[str]) -> str | None:
    if match := _ONLY_A_LETTER.fullmatch(text) or _LEADING_LETTER.match(text):
        return match[1].upper()
    return dict(zip(entries, ascii_uppercase, strict=False)).get(_plain(text, True))


def _is_right(given: str, answer: Any, ignore_case: bool) -> bool:
    truths = [str(each) for each in (answer if isinstance(answer, list) else [answer])]
    return _plain(given, ignore_case) in [_plain(final_answer(truth) or truth, ignore_case) for truth in truths]


def _plain(text: str, ignore_case: bool) -> str:
    text = " ".join(text.split())
    text = text.removesuffix(".").strip("*") or text
    return text.casefold() if ignore_case else text
