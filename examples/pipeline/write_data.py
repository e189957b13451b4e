"""Writes demonstrations.jsonl and test.jsonl, in the form of the built-in task `ages`."""

import json
import random
import re
from pathlib import Path

from stepwell.environments import ages

HERE = Path(__file__).parent
TEST_NAMES = "Albert Betty Colin Daisy Edgar Flora Gavin Hazel Irene Jacob Karen Louis Mabel Noah Pearl Simon"


def weak_solver(prompt: str, rng: random.Random) -> str:
    """It knows what a reply looks like, and does not read the question: it guesses one of the three ages."""
    return rng.choice(re.findall(r"\d+", prompt))


def test_row(rng: random.Random) -> dict[str, str]:
    people = list(zip(rng.sample(TEST_NAMES.split(), 3), rng.sample(range(10, 100), 3), strict=True))
    name, age = rng.choice(people)
    facts = "{}, {} and {}".format(*(f"{each} is {years}" for each, years in people))
    return {"prompt": f"{facts}. How old is {name}?", "answer": str(age)}


def write(name: str, rows: list[dict[str, str]]) -> None:
    (HERE / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    prompts, rng = [row["prompt"] for row in ages.rows("train")[:192]], random.Random("demonstrations")
    write("demonstrations.jsonl", [{"prompt": prompt, "completion": weak_solver(prompt, rng)} for prompt in prompts])
    rng = random.Random("test")
    write("test.jsonl", [test_row(rng) for _ in range(300)])
