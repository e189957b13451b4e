"""Rewards to advantages."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import median_low

from stepwell.configs.grpo import AdvantageEstimatorConfig

EPSILON = 1e-6
RELATIVE_TOLERANCE = 1e-9
ABSOLUTE_TOLERANCE = 1e-14
"""An absolute tolerance, for sums that cancel, such as 0.1 + 0.2 - 0.3, whose size says nothing of their terms'."""


def group_members(groups: Iterable[int]) -> list[list[int]]:
    """The sample indices of each group, in order of first appearance."""
    members = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    return list(members.values())


def are_equal(rewards: Collection[float], size: float | None = None) -> bool:
    """Whether they are equal apart from rounding, which is relative to `size`: by default the largest one's."""
    size = _largest(rewards) if size is None else size
    return not rewards or max(rewards) - min(rewards) <= max(RELATIVE_TOLERANCE * size, ABSOLUTE_TOLERANCE)


def grpo_advantages(
    rewards: Sequence[float | None], groups: Sequence[int], estimator: AdvantageEstimatorConfig
) -> list[float | None]:
    """Compares each reward with its group's. An unscorable sample (None) stays None and joins no baseline."""
    advantages: list[float | None] = [None] * len(rewards)
    for members in group_members(groups):
        scored = {i: reward for i in members if (reward := rewards[i]) is not None}
        for i, advantage in zip(scored, _within_group(list(scored.values()), estimator), strict=True):
            advantages[i] = advantage
    return advantages


def gdpo_advantages(
    scores: Mapping[str, Sequence[float | None]],
    weights: Sequence[Mapping[str, float]],
    groups: Sequence[int],
    estimator: AdvantageEstimatorConfig,
    is_scored: Sequence[bool] | None = None,
) -> list[float | None]:
    """Each function's scores against the group's, then their sum, by each sample's weights, against the batch's.

    A sample that `is_scored` may lack the score of a function that skipped it: it joins no baseline of that function,
    and gets nothing from it. By default, a sample that lacks any score is unscorable.
    """
    if is_scored is None:
        is_scored = [all(scores[name][i] is not None for name in own) for i, own in enumerate(weights)]
    each = {
        name: grpo_advantages(
            [s if known else None for s, known in zip(own, is_scored, strict=True)], groups, estimator
        )
        for name, own in scores.items()
    }
    terms = [[weight * (each[name][i] or 0) for name, weight in own.items()] for i, own in enumerate(weights)]
    sums: list[float | None] = [None] * len(groups)
    for members in group_members(groups):
        # Functions may cancel. A spread just past the tolerance leaves rounding of up to about 1e-7 of a term.
        residue = EPSILON * _largest(term for i in members for term in terms[i])
        cancels = all(abs(math.fsum(terms[i])) <= residue for i in members)
        for i in members:
            sums[i] = (0.0 if cancels else math.fsum(terms[i])) if is_scored[i] else None
    whitened = grpo_advantages(sums, [0] * len(sums), AdvantageEstimatorConfig())
    # Under leave-one-out the batch's mean is not 0, and must not become a signal in groups that have none.
    with_signal = {group for group, total in zip(groups, sums, strict=True) if total}
    return [a if a is None or group in with_signal else 0.0 for a, group in zip(whitened, groups, strict=True)]


def whiten_by_token(advantages: Sequence[float | None], lengths: Sequence[int]) -> list[float | None]:
    """Shifts and scales the advantages to a mean of 0 and a variance of 1 over all tokens."""
    scored = [(value, length) for value, length in zip(advantages, lengths, strict=True) if value is not None]
    if are_equal([value for value, _ in scored]):
        return [None if value is None else 0.0 for value in advantages]
    tokens = sum(length for _, length in scored)
    mean = math.fsum(value * length for value, length in scored) / tokens
    variance = math.fsum((value - mean) ** 2 * length for value, length in scored) / tokens
    std = math.sqrt(max(variance, 1e-8))
    return [None if value is None else _without_residue(value - mean, std) / std for value in advantages]


def clip(advantage: float | None, low: float | None, high: float | None) -> float | None:
    if advantage is None:
        return None
    return min(max(advantage, -math.inf if low is None else low), math.inf if high is None else high)


def _within_group(rewards: list[float], estimator: AdvantageEstimatorConfig) -> list[float]:
    count, size = len(rewards), _largest(rewards)
    if are_equal(rewards):
        return [0.0] * count
    if estimator.use_leave_one_out_baseline:
        baselines = [_mean_and_std(rewards[:i] + rewards[i + 1 :], size) for i in range(count)]
    else:
        baselines = [_mean_and_std(rewards, size)] * count
    advantages = []
    for reward, (mean, std) in zip(rewards, baselines, strict=True):
        advantage = _without_residue(reward - mean, std)
        if estimator.normalize_rewards:  # peers that nearly agree would give a left-out sample any advantage at all
            advantage = min(max(advantage / (std + EPSILON if std else 1), -count), count)
        advantages.append(float(advantage))
    return advantages


def _mean_and_std(values: list[float], size: float) -> tuple[float, float]:
    # Equality is tested first, or a rounding residue would pass for spread and be divided by.
    if are_equal(values, size):
        return median_low(values), 0.0
    mean = math.fsum(values) / len(values)
    return mean, math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)


def _without_residue(difference: float, size: float) -> float:
    """Returns exactly 0 for a value that is 0 apart from rounding, since any other advantage counts as a signal."""
    return 0.0 if abs(difference) <= RELATIVE_TOLERANCE * size else difference


def _largest(values: Iterable[float]) -> float:
    return max(map(abs, values), default=0.0)
