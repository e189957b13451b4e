"""An SFT or DPO row in a run's copy of the data. It holds the example, from which the prompt and the answer follow."""

from typing import Any, Self

from stepwell.environments.columns import ANSWER_KEYS, first_column
from stepwell.environments.examples import Example
from stepwell.environments.messages import Messages
from stepwell.environments.rows import Row


class ExampleRow(Row):
    example: Example
    """Not a dataclass field, so that `asdict` gives a plain `Row`'s fields to the batch and to rewards."""

    @classmethod
    def load(cls, line: int, stored: dict[str, Any], answers: list[Any], *rest: Any) -> Self:
        example = Example(**stored)
        row = cls(line, *_prompt_and_answer(example, answers), *rest)
        object.__setattr__(row, "example", example)
        return row


def example_of(row: Row) -> Example:
    """`row` is from a `Dataset` that was copied for SFT or DPO."""
    assert isinstance(row, ExampleRow), "the rows were copied for GRPO"
    return row.example


def store(example: Example, answers: list[Any]) -> tuple[dict[str, Any], list[Any]]:
    """`answers` holds the answer column's value, or nothing if the last reply is the answer."""
    stored: dict[str, Any] = {"prompt": example.prompt, "replies": example.replies}
    if example.tools:
        stored["tools"] = example.tools
    return stored, [] if answers and answers[0] == _text(example.replies[0]) else answers


def split_key(stored: dict[str, Any], answers: list[Any], columns: dict[str, Any]) -> tuple[Any, Any]:
    """What decides whether a row is held out. For SFT it is as for GRPO, so that two stages hold out the same rows."""
    example = Example(**stored)
    if example.prompt is None:
        return "", example.replies[0]
    has_no_answer = (
        not answers and first_column(columns, ("completion", "response")) and not first_column(columns, ANSWER_KEYS)
    )
    return (example.prompt, None) if len(example.replies) > 1 or has_no_answer else _prompt_and_answer(example, answers)


def as_conversation(turns: str | Messages, role: str) -> Messages:
    return [{"role": role, "content": turns}] if isinstance(turns, str) else turns


def _prompt_and_answer(example: Example, answers: list[Any]) -> tuple[str | Messages, Any]:
    prompt, reply = example.prompt, example.replies[0]
    if prompt is None:
        return "", None
    if len(example.replies) == 1 and not isinstance(reply, str):
        last_turn = max((place for place, each in enumerate(reply, 1) if each["role"] != "assistant"), default=0)
        prompt = as_conversation(prompt, "user") + reply[:last_turn] if last_turn else prompt
    return prompt, answers[0] if answers else _text(reply)


def _text(reply: str | Messages) -> str:
    return reply if isinstance(reply, str) else str(reply[-1]["content"])
