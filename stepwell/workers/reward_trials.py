"""Tries the rewards out before a run."""

import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from stepwell.configs.recipe import Recipe
from stepwell.environments.datasets import Dataset, DatasetInfo
from stepwell.environments.grader import Grader
from stepwell.environments.prompts import Prompter
from stepwell.environments.rewards import Completion
from stepwell.errors import BadInput, StepwellError


def try_rewards(recipe: Recipe, prompter: Prompter, info: DatasetInfo, data: Path) -> list[dict[str, Any]]:
    """On each dataset's first row, with its own answer as the reply and with a wrong one."""
    found, first = [], 0
    for rows in [part.rows for part in info.parts] or [info.rows]:
        (row,), first = Dataset(data, "train").take([first]), first + rows
        right = "An answer." if row.answer is None else str(row.answer)
        wrong = re.sub(r"\d+(?=\D*$)", lambda number: f"{number[0]}1", right, count=1)
        wrong = wrong if wrong != right else "I don't know."
        reply = Completion(row, info.source_of(row))
        replies = [replace(reply, text=text, ids=prompter.encode([text])[0]) for text in (right, wrong)]
        env = recipe.envs[row.dataset]
        try:
            with closing(Grader(env, recipe.extra)) as grader:
                scores = grader.score(replies)
        except StepwellError as error:
            raise BadInput(str(error)) from None
        for name in env.reward_names:
            on_right, on_wrong = scores[f"rewards/{name}"]
            found.append({"dataset": row.dataset, "reward": name, "true_answer": on_right, "wrong_answer": on_wrong})
    return found
