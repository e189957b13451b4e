"""Micro-batch plans, made from lengths alone. Samples are named by their position in the batch.

A reply's last token predicts nothing, so the model never reads it and it takes no room.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from stepwell.errors import BadInput

Tree = list[int]
"""Samples that share one copy of their prompt."""


class Shape(NamedTuple):
    prompt_key: Hashable
    """Identifies the prompt: it is equal only for equal prompts."""
    prompt_length: int
    reply_length: int

    @property
    def tokens(self) -> int:
        return self.prompt_length + self.reply_length - 1


def plan_trees(shapes: Sequence[Shape], budget: int) -> list[list[Tree]]:
    """Packs trees into rows of at most `budget` tokens. A group too large for one repeats its prompt."""
    _check_fit(shapes, budget)
    groups: dict[Hashable, list[int]] = {}
    for sample, shape in enumerate(shapes):
        groups.setdefault(shape.prompt_key, []).append(sample)
    trees: list[Tree] = []
    sizes: list[int] = []
    for group in groups.values():
        prompt = shapes[group[0]].prompt_length
        replies = [shapes[sample].reply_length - 1 for sample in group]
        for part in _first_fit_decreasing(replies, budget - prompt):
            trees.append([group[i] for i in part])
            sizes.append(prompt + sum(replies[i] for i in part))
    return [[trees[i] for i in row] for row in _first_fit_decreasing(sizes, budget)]


def plan_rows(shapes: Sequence[Shape], budget: int) -> list[list[int]]:
    """Gives each sample its own row. A micro-batch holds at most `budget` tokens, padding included."""
    _check_fit(shapes, budget)
    batches: list[list[int]] = []
    for sample in sorted(range(len(shapes)), key=lambda i: -shapes[i].tokens):
        if not batches or (len(batches[-1]) + 1) * shapes[batches[-1][0]].tokens > budget:
            batches.append([])
        batches[-1].append(sample)
    return batches


def _first_fit_decreasing(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    bins: list[list[int]] = []
    room: list[int] = []
    for item in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        chosen = next((i for i, free in enumerate(room) if free >= sizes[item]), len(bins))
        if chosen == len(bins):
            bins.append([])
            room.append(capacity)
        bins[chosen].append(item)
        room[chosen] -= sizes[item]
    return bins


def _check_fit(shapes: Sequence[Shape], budget: int) -> None:
    longest = max((shape.tokens for shape in shapes), default=0)
    if longest > budget:
        raise BadInput(
            f"A sample needs {longest} tokens, but micro-batches hold {budget}. Raise policy.train_mb_tokens."
        )
