"""Rewards to advantages."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from stepwell.configs.algorithm import AdvantageEstimator

EPSILON = 1e-6


def group_members(groups: Iterable[int]) -> list[list[int]]:
    """The sample indices of each group, in order of first appearance."""
    members = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    return list(members.values())


def grpo_advantages(
    rewards: Sequence[float | None], groups: Sequence[int], estimator: AdvantageEstimator
) -> list[float | None]:
    """Each reward against its group's. An unscorable sample (None) stays None and joins no baseline."""
    advantages: list[float | None] = [None] * len(rewards)
    for members in group_members(groups):
        scored = {i: reward for i in members if (reward := rewards[i]) is not None}
        if len(set(scored.values())) <= 1:
            baselines = {i: (reward, 0.0) for i, reward in scored.items()}
        elif estimator.use_leave_one_out_baseline:
            baselines = {i: _mean_and_std([r for j, r in scored.items() if j != i]) for i in scored}
        else:
            baselines = dict.fromkeys(scored, _mean_and_std(list(scored.values())))
        for i, (mean, std) in baselines.items():
            scale = std + EPSILON if estimator.normalize_rewards and std > 0 else 1.0
            advantages[i] = (scored[i] - mean) / scale
    return advantages


def gdpo_advantages(
    scores: Mapping[str, Sequence[float | None]],
    weights: Sequence[Mapping[str, float]],
    groups: Sequence[int],
    estimator: AdvantageEstimator,
) -> list[float | None]:
    """Each function's scores against the group's, then their sum, by each sample's weights, against the batch's."""
    is_scored = [all(scores[name][i] is not None for name in own) for i, own in enumerate(weights)]
    each = {
        name: grpo_advantages(
            [s if known else None for s, known in zip(own, is_scored, strict=True)], groups, estimator
        )
        for name, own in scores.items()
    }
    sums = [
        math.fsum(weight * (each[name][i] or 0) for name, weight in own.items()) if is_scored[i] else None
        for i, own in enumerate(weights)
    ]
    # The batch's mean is 0 but for a rounding residue, which must not become a signal in groups that have none.
    whitened = grpo_advantages(sums, [0] * len(sums), AdvantageEstimator())
    return [0.0 if value is not None and abs(value) < 1e-12 else value for value in whitened]


def whiten_by_token(advantages: Sequence[float | None], lengths: Sequence[int]) -> list[float | None]:
    """To a mean of 0 and a variance of 1 over all tokens."""
    scored = [(value, length) for value, length in zip(advantages, lengths, strict=True) if value is not None]
    if len({value for value, _ in scored}) <= 1:
        return [None if value is None else 0.0 for value in advantages]
    tokens = sum(length for _, length in scored)
    mean = math.fsum(value * length for value, length in scored) / tokens
    variance = math.fsum((value - mean) ** 2 * length for value, length in scored) / tokens
    return [None if value is None else (value - mean) / math.sqrt(max(variance, 1e-8)) for value in advantages]


def clip(advantage: float | None, low: float | None, high: float | None) -> float | None:
    if advantage is None:
        return None
    return min(max(advantage, -math.inf if low is None else low), math.inf if high is None else high)


def _mean_and_std(values: list[float]) -> tuple[float, float]:
    # Equality is tested first, or a rounding residue would pass for spread and be divided by.
    if len(set(values)) == 1:
        return values[0], 0.0
    mean = math.fsum(values) / len(values)
    return mean, math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)
