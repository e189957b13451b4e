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
    trees: list[Tree] = []
    sizes: list[int] = []
    for group in _groups(shapes):
        prompt = shapes[group[0]].prompt_length
        replies = [shapes[sample].reply_length - 1 for sample in group]
        for part in _first_fit_decreasing(replies, budget - prompt):
            trees.append([group[i] for i in part])
            sizes.append(prompt + sum(replies[i] for i in part))
    return [[trees[i] for i in row] for row in _first_fit_decreasing(sizes, budget)]


def plan_rows(shapes: Sequence[Shape], budget: int, *, whole_groups: bool = False) -> list[list[int]]:
    """Gives each sample its own row. A micro-batch holds at most `budget` tokens, padding included.

    With `whole_groups`, the samples of a prompt stay together if they fit.
    """
    _check_fit(shapes, budget)

    def longest(samples: list[int]) -> int:
        return max(shapes[sample].tokens for sample in samples)

    units: list[list[int]] = []
    for group in _groups(shapes) if whole_groups else ([sample] for sample in range(len(shapes))):
        units += [group] if len(group) * longest(group) <= budget else [[sample] for sample in group]
    batches: list[list[int]] = []
    width = 0
    for unit in sorted(units, key=longest, reverse=True):
        if not batches or (len(batches[-1]) + len(unit)) * width > budget:
            batches.append([])
            width = longest(unit)
        batches[-1] += unit
    return batches


def _groups(shapes: Sequence[Shape]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for sample, shape in enumerate(shapes):
        groups.setdefault(shape.prompt_key, []).append(sample)
    return list(groups.values())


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
