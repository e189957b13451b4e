"""Makes up a right and a wrong reply to a row, for trying the rewards out."""

import json
import re
from collections.abc import Iterator
from string import ascii_uppercase
from typing import Any

from stepwell.environments.rewards import Completion

# A grader may insist on one of these marks, and is none the worse for it.
_FORMS = (
    "@",
    "\\boxed{@}",
    "#### @",
    "Answer: @",
    "<answer>@</answer>",
    "<think>\nLet me see.\n</think>\n<answer>\n@\n</answer>",
    "<think>\nLet me see.\n</think>\nThe answer is $\\boxed{@}$.",
    "```\n@\n```",
)
_FIRST_DIGIT = re.compile(r"(?<![\d.])[0-9]")
_JSON_VALUE = re.compile(r'(?<=[:,] )(?:true|false|"(?=[^"]*"[,}\]]))|(?<=\[)"')


def reply_pairs(sample: Completion) -> Iterator[tuple[str, str]]:
    """The plainest first: the answer itself, and the same with other numbers."""
    truths = [text for truth in (sample.row.answer, sample.ground_truth) for text in _as_replies(truth, sample)]
    for form in _FORMS:
        for right in dict.fromkeys(truths or ["An answer."]):
            yield form.replace("@", right), form.replace("@", _wrong(right))


def _wrong(right: str) -> str:
    """As long as the right one where that can be, so that a length penalty hides no broken grader. JSON stays JSON."""
    wrong = _FIRST_DIGIT.sub(lambda digit: str(int(digit[0]) % 9 + 1), right)
    if wrong == right and right.startswith(('{"', '["')):
        wrong = _JSON_VALUE.sub(lambda value: {"true": "false", "false": "true"}.get(value[0], '"not '), right)
    return wrong if wrong != right else "I don't know."


def as_text(answer: Any) -> str:
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)


def _as_replies(truth: Any, sample: Completion) -> Iterator[str]:
    if truth in (None, ""):
        return
    yield (text := as_text(truth))
    if isinstance(truth, list) and truth:  # of answers that are all right
        yield as_text(truth[0])
    if {"choices", "options"} & sample.row.columns.keys():
        yield from (letter for index, letter in enumerate(ascii_uppercase) if text == str(index))
