"""The quick start's task: pick one person's age out of a sentence, and say nothing else with a number."""

import random
import re
from typing import Literal

_NAMES = {
    "train": "Alice Anna Ben Bob Carl Clara David Emma Eva Frank Grace Henry Jack Julia Kate Leo Lucy Maria "
    "Mark Nick Olivia Paul Rose Sam Sarah Tom",
    "validation": "Adam Chloe Diana Eric Fiona George Helen Ivan Laura Oscar Peter Ruth",
}
_ROWS = {"train": 2000, "validation": 100}
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")


def rows(split: Literal["train", "validation"]) -> list[dict[str, str]]:
    """The same rows on every call. The two splits have no name in common."""
    rng = random.Random(split)
    return [_row(rng, _NAMES[split].split()) for _ in range(_ROWS[split])]


def pairs(split: Literal["train", "validation"]) -> list[dict[str, str]]:
    """The same questions for DPO. The rejected reply gives the age of another person in the sentence."""
    rng, found = random.Random(f"{split} pairs"), []
    for row in rows(split):
        name = row["prompt"].removesuffix("?").rpartition(" ")[2]
        other = rng.choice([age for age in _NUMBER.findall(row["prompt"]) if age != row["answer"]])
        found.append(row | {"chosen": f"{name} is {row['answer']}.", "rejected": f"{name} is {other}."})
    return found


def exact(completion: str, answer: str, finish_reason: str) -> float:
    """1 if the reply ends by itself and holds exactly one number, the right one."""
    return float(finish_reason == "stop" and _NUMBER.findall(completion) == [answer])


def partial(completion: str, answer: str, finish_reason: str) -> float:
    """1 where `exact` is, and up to 0.5 on the way there, so that a group with no right reply has a signal.

    The number must come early. Otherwise the model settles on "Given that Nick is 75 years old, we know",
    which has no room left to end. A second number forfeits all, or it settles on repeating the prompt.
    """
    numbers = list(_NUMBER.finditer(completion))
    if len(numbers) != 1:
        return 0.0
    if exact(completion, answer, finish_reason):
        return 1.0
    earliness = min(1.0, 3 / (1 + len(completion[: numbers[0].start()].split())))
    return earliness * (0.5 if numbers[0][0] == answer or finish_reason == "stop" else 0.25)


def _row(rng: random.Random, names: list[str]) -> dict[str, str]:
    people = list(zip(rng.sample(names, 3), rng.sample(range(10, 100), 3), strict=True))
    first, second, third = (f"{name} is {age}" for name, age in people)
    name, age = rng.choice(people)
    return {"prompt": f"{first}, {second} and {third}. How old is {name}?", "answer": str(age)}
