"""Grades GSM8K's solutions against their own answers, as they are and rewritten as replies.

Usage: python benchmarks/math_reward.py FILE, where FILE is GSM8K's test.jsonl.
"""

import json
import re
import sys
import time
from contextlib import closing
from pathlib import Path

from stepwell.configs.env import EnvConfig
from stepwell.environments.grader import Grader
from stepwell.environments.reward_arguments import Completion
from stepwell.environments.rows import Row


def changed(solution: str) -> str:
    steps, _, number = solution.rpartition("####")
    return f"{steps}#### {int(number.replace(',', '')) + 1}"


def prose(solution: str) -> str:
    """With no marker, so that the answer must be found in the last sentence."""
    return re.sub("<<.*?>>", "", solution.rpartition("####")[0])


def after_reasoning(solution: str) -> str:
    return f"<think>{changed(solution)}\nNo.</think>The answer is{solution.rpartition('####')[2]}."


CASES = (
    ("as they are", str, 1),
    ("number changed", changed, 0),
    ("prose only", prose, 1),
    ("after wrong reasoning", after_reasoning, 1),
)


def main(file: str) -> None:
    solutions = [json.loads(line)["answer"] for line in Path(file).read_text().splitlines()]
    rows = [Row(line, "", solution, {}) for line, solution in enumerate(solutions, 1)]
    with closing(Grader(EnvConfig.model_validate({"rewards": ["math"]}), {})) as grader:
        grader.score([Completion(rows[0], file, rows[0].answer)])  # waits for the process to start
        for name, edit, expected in CASES:
            began = time.perf_counter()
            rewards = grader.score([Completion(row, file, edit(row.answer)) for row in rows])["reward"]
            seconds = time.perf_counter() - began
            print(f"{name}: {rewards.count(expected)} of {len(rows)} get {expected}, in {seconds:.2f} s")


if __name__ == "__main__":
    main(sys.argv[1])
