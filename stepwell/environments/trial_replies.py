"""Makes up right and wrong replies to a row, for trying the rewards out."""

import re
from collections.abc import Iterator
from string import ascii_uppercase
from typing import Any

from stepwell.environments.cells import as_text
from stepwell.environments.reward_arguments import Completion

# A correct grader may accept only one of these answer formats.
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
_WHOLE_PART = re.compile(r"(?<![\d.])\d+")
_JSON_VALUE = re.compile(r'(?<=[:,] )(?:true|false|"(?=[^"]*"[,}\]]))|(?<=\[)"')


def synthetic_replies(sample: Completion) -> Iterator[list[str]]:
    """A right reply and then wrong ones, in one form after another. The plainest is the answer itself."""
    truths = [text for truth in (sample.row.answer, sample.ground_truth) for text in _as_replies(truth, sample)]
    for form in _FORMS:
        for right in dict.fromkeys(truths or ["An answer."]):
            yield [form.replace("@", text) for text in (right, *_wrong_answers(right))]


def _wrong_answers(right: str) -> list[str]:
    """One wrong answer is as long as the right one, if possible, so that a length penalty hides no broken grader."""
    zeros = "" if right.isdecimal() else "0"  # JSON allows no leading zeros
    if (longer := _WHOLE_PART.sub(lambda number: f"{number[0]}1".lstrip(zeros), right)) != right:
        return [longer, _WHOLE_PART.sub(lambda number: f"{int(number[0][0]) % 9 + 1}{number[0][1:]}", right)]
    other = _JSON_VALUE.sub(lambda value: {"true": "false", "false": "true"}.get(value[0], '"not '), right)
    return [other if other != right and right.startswith(('{"', '["')) else "I don't know."]


def _as_replies(truth: Any, sample: Completion) -> Iterator[str]:
    if truth in (None, ""):
        return
    yield (text := as_text(truth))
    if isinstance(truth, list) and truth:  # a list of accepted answers
        yield as_text(truth[0])
    if {"choices", "options"} & sample.row.columns.keys():
        yield from (letter for index, letter in enumerate(ascii_uppercase) if text == str(index))
