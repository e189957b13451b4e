"""Splits a batch over workers, from its metadata alone. Samples are named by their position."""

import heapq
from collections.abc import Sequence
from itertools import pairwise

from stepwell.algorithms.advantages import group_members

Shards = list[list[int]]


def even_ranges(count: int, parts: int) -> list[range]:
    """Splits `range(count)` into up to `parts` consecutive ranges, the longer ones first, and none empty."""
    size, longer = divmod(count, parts)
    edges = [part * size + min(part, longer) for part in range(min(parts, count) + 1)]
    return [range(start, stop) for start, stop in pairwise(edges)]


def plan_shards(
    groups: Sequence[int],
    prompt_lengths: Sequence[int],
    reply_lengths: Sequence[int],
    count: int,
    *,
    may_split: bool = True,
) -> Shards:
    """`count` shards, of which the heaviest is light. Some may be empty.

    A shard computes each of its prompts once, so a split group costs its prompt again. Groups are split only if
    the heaviest shard is lighter for it all the same.
    """
    members = group_members(groups)
    costs = [prompt_lengths[group[0]] + sum(reply_lengths[i] for i in group) for group in members]
    shards: Shards = [[] for _ in range(count)]
    loads = [(0, shard) for shard in range(count)]
    for index in sorted(range(len(members)), key=lambda i: -costs[i]):
        load, shard = loads[0]
        heapq.heapreplace(loads, (load + costs[index], shard))
        shards[shard] += members[index]
    too_light, heaviest = (sum(costs) - 1) // count, max(loads)[0]
    while may_split and heaviest - too_light > 1:
        capacity = (too_light + heaviest) // 2
        filled = _fill_in_order(members, prompt_lengths, reply_lengths, capacity)
        if filled and len(filled) <= count:
            shards, heaviest = filled + [[] for _ in range(count - len(filled))], capacity
        else:
            too_light = capacity
    return [sorted(shard) for shard in shards]


def _fill_in_order(
    members: Shards, prompt_lengths: Sequence[int], reply_lengths: Sequence[int], capacity: int
) -> Shards | None:
    """Fills one shard after another, which splits at most one group between each two."""
    shards: Shards = []
    room = 0
    for group in members:
        for place, sample in enumerate(group):
            room -= reply_lengths[sample] + (0 if place else prompt_lengths[sample])
            if room < 0:
                shards.append([])
                room = capacity - prompt_lengths[sample] - reply_lengths[sample]
                if room < 0:
                    return None
            shards[-1].append(sample)
    return shards
