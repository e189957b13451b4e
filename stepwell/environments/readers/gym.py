"""Generates the rows of a reasoning-gym task."""

import difflib
import json
from typing import Any

from stepwell.environments.readers import Records
from stepwell.errors import BadInput

PREFIX = "reasoning-gym:"
_ROWS = {"train": 10_000, "validation": 200}
# A task seeds row i with seed + i, so the splits' seeds must lie further apart than any size.
_SEEDS = {"train": 1, "validation": 2**30}


def read_gym(source: str, split: str, key: str) -> Records:
    task, _, size = source.removeprefix(PREFIX).partition(":")
    if size and not (size.isdecimal() and len(size) < 9 and int(size)):
        raise BadInput(f"{key}: write {PREFIX}TASK or {PREFIX}TASK:SIZE with 1 to 99999999 rows, not {source!r}.")
    try:
        from reasoning_gym import factory
    except ImportError:
        raise BadInput(f"{key}: {source} needs reasoning-gym. Install stepwell's `reasoning-gym` extra.") from None
    if task not in factory.DATASETS:
        nearest = difflib.get_close_matches(task, list(factory.DATASETS), cutoff=0)
        raise BadInput(f"{key}: reasoning-gym has no task {task!r}. The nearest are {', '.join(nearest)}.")
    try:
        rows = factory.create_dataset(task, size=int(size or _ROWS[split]), seed=_SEEDS[split])
        for number, row in enumerate(rows, 1):
            yield number, json.loads(json.dumps(row, default=_plain)) | {"reasoning_gym": task}
    except Exception as error:  # each task fails in its own way
        raise BadInput(f"{key}: reasoning-gym can't generate {task}: {type(error).__name__}: {error}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return value.tolist() if hasattr(value, "tolist") else str(value)
