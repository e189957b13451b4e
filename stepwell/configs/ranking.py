"""The metrics that can rank checkpoints, and the one that does by default."""

from collections.abc import Iterable

from stepwell.configs.operations import CheckpointingConfig

_LOWER_IS_BETTER = ("validation/loss", "train/loss", "validation/teacher_kl", "train/teacher_kl")
_WITH_REWARDS = ("validation/accuracy", "validation/pass_k", "validation/reward", "validation/avg_length")
_OF_GRPO = ("loss", "kl_penalty", "approx_entropy", "truncation_rate", "mean_gen_tokens_per_sample")
_ALWAYS = {
    "grpo": tuple(f"train/{name}" for name in _OF_GRPO),
    "distillation": ("validation/teacher_kl", "train/teacher_kl", *(f"train/{name}" for name in _OF_GRPO)),
    "sft": ("validation/loss", "train/loss"),
    "dpo": (
        *(f"validation/{name}" for name in ("loss", "preference_accuracy", "margin")),
        *(f"train/{name}" for name in ("loss", "accuracy", "margin")),
    ),
}


def ranking_metrics(kind: str, reward_names: Iterable[str]) -> list[str]:
    """What a run of this kind, an algorithm or `distillation`, can be ranked by. The default comes first."""
    names = list(dict.fromkeys(reward_names))
    is_offline = kind in ("sft", "dpo")
    if not names:
        return [*_ALWAYS[kind], *([] if is_offline else ["validation/avg_length"])]
    sampled = [] if is_offline else ["train/reward", *(f"train/rewards/{name}" for name in names)]
    return [*_WITH_REWARDS, *_ALWAYS[kind], *sampled]


def with_ranking(settings: CheckpointingConfig, kind: str, *, has_rewards: bool) -> CheckpointingConfig:
    """Fills in the metric and its direction where they were not given. Plain GRPO keeps the section's own defaults."""
    if kind == "grpo":
        return settings
    given = settings.model_fields_set
    metric = settings.metric_name if has_rewards or "metric_name" in given else _ALWAYS[kind][0]
    is_higher = settings.higher_is_better if "higher_is_better" in given else metric not in _LOWER_IS_BETTER
    return settings.model_copy(update={"metric_name": metric, "higher_is_better": is_higher})
