"""From a reply's weighted reward to the one that advantages are made of, and which groups are worth training on."""

from collections.abc import Sequence

from stepwell.algorithms.advantages import are_equal, group_members
from stepwell.configs.grpo import RewardScalingConfig, RewardShapingConfig


def scale(reward: float | None, config: RewardScalingConfig) -> float | None:
    if reward is None or not config.enabled:
        return reward
    share = (reward - config.source_min) / (config.source_max - config.source_min)
    return config.target_min + min(1.0, max(0.0, share)) * (config.target_max - config.target_min)


def shape(
    reward: float | None, length: int, is_cut_off: bool, config: RewardShapingConfig, longest: int
) -> float | None:
    """`longest` stands in for a `max_response_length` that is not set."""
    if reward is None or not config.enabled:
        return reward
    if config.stop_properly_penalty_coef is not None:
        return min(reward, reward * config.stop_properly_penalty_coef) if is_cut_off else reward
    limit = config.max_response_length or longest
    buffer = config.overlong_buffer_length or max(1, limit // 5)
    return reward - max(0, length - (limit - buffer)) / buffer * config.overlong_buffer_penalty


def groups_with_spread(rewards: Sequence[float | None], groups: Sequence[int]) -> list[list[int]]:
    """The samples of each group whose scored replies don't all have one reward, apart from rounding."""
    return [
        members
        for members in group_members(groups)
        if not are_equal([reward for i in members if (reward := rewards[i]) is not None])
    ]
