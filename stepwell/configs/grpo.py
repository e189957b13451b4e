"""The `grpo` section."""

import math
from typing import ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from stepwell.configs.algorithm import AlgorithmConfig
from stepwell.configs.base import Section


class AdvantageEstimatorConfig(Section):
    """How rewards become advantages."""

    name: Literal["grpo", "reinforce_plus_plus", "gdpo"] = "grpo"
    """The advantage estimator: a group baseline (`grpo`), whitening over the batch, or one baseline per reward."""
    normalize_rewards: bool = True
    """Divide each advantage by the standard deviation of its group's rewards."""
    use_leave_one_out_baseline: bool = False
    """Leave each reply out of its own baseline, as RLOO does."""
    minus_baseline: bool = True
    """For `reinforce_plus_plus`: subtract the group's mean before whitening."""

    @model_validator(mode="after")
    def _refuse_unused_settings(self) -> Self:
        if self.name == "reinforce_plus_plus":
            self.refuse_changed("normalize_rewards", "use_leave_one_out_baseline", unless="`name` is grpo or gdpo")
        else:
            self.refuse_changed("minus_baseline", unless="`name` is reinforce_plus_plus")
        return self


class RewardScalingConfig(Section):
    """Clamps rewards to a range, and maps that to another."""

    enabled: bool = False
    """Clamp rewards to the source range, and map them linearly to the target range."""
    source_min: float = 0.0
    """The lower end of the source range. Lower rewards are raised to it."""
    source_max: float = 1.0
    """The upper end of the source range. Higher rewards are lowered to it."""
    target_min: float = 0.0
    """The reward that `source_min` is mapped to."""
    target_max: float = 1.0
    """The reward that `source_max` is mapped to."""

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if not self.enabled:
            self.refuse_changed(unless="`enabled` is true")
        if self.source_min >= self.source_max or self.target_min >= self.target_max:
            raise ValueError("should have each minimum below its maximum")
        return self


class RewardShapingConfig(Section):
    """Penalties for long replies, after scaling."""

    enabled: bool = False
    """Lower the rewards of long replies, after reward scaling: DAPO's overlong penalty."""
    max_response_length: int | None = Field(None, ge=1)
    """The reply length in tokens at which the whole overlong penalty applies; null means the longest possible."""
    overlong_buffer_length: int | None = Field(None, ge=1)
    """The penalty grows from 0 over this many tokens before `max_response_length`; null means a fifth of that."""
    overlong_buffer_penalty: float = Field(1.0, ge=0)
    """What is taken off the reward of a reply that reaches `max_response_length`."""
    stop_properly_penalty_coef: float | None = Field(None, ge=0, le=1)
    """In place of the overlong penalty, multiply a truncated reply's reward by this, if the reward is positive."""

    @model_validator(mode="after")
    def _refuse_unused_settings(self) -> Self:
        if not self.enabled:
            self.refuse_changed(unless="`enabled` is true")
        if self.stop_properly_penalty_coef is not None:
            others = "max_response_length", "overlong_buffer_length", "overlong_buffer_penalty"
            self.refuse_changed(*others, unless="`stop_properly_penalty_coef` is null")
        return self


class AsyncGrpoConfig(Section):
    """Overlapping generation with training."""

    enabled: bool = False
    """Generate later batches while the current one trains. Each is then sampled from weights `lag` steps old."""
    lag: int = Field(1, ge=1)
    """How many steps old the weights are that each batch is sampled from, and so how many batches run ahead."""
    max_trajectory_age_steps: int | None = Field(1, ge=1, validate_default=True)
    """An upper bound on `lag`, if you set it. Left at its default, or null, it allows any lag."""

    @field_validator("max_trajectory_age_steps")
    @classmethod
    def _lift_the_default_bound(cls, value: int | None, info: ValidationInfo) -> int | None:
        """Stored recipes and the run form spell out the default, so here a 1 can't count as set by hand."""
        return None if value == 1 and info.data.get("lag", 1) > 1 else value

    @model_validator(mode="after")
    def _check_lag(self) -> Self:
        if not self.enabled:
            self.refuse_changed("lag", unless="`enabled` is true")
        if (bound := self.max_trajectory_age_steps) and bound < self.lag:
            raise ValueError(lag_above_bound(self.lag, bound))
        return self


def lag_above_bound(lag: int, bound: int) -> str:
    return f"`lag` is {lag}, but `max_trajectory_age_steps` allows only {bound}. Raise that, or set it to null"


class GrpoConfig(AlgorithmConfig):
    """Batch shape, run length and validation."""

    section: ClassVar[str] = "grpo"

    num_prompts_per_step: int = Field(4, ge=1)
    """Prompts in a step's batch."""
    num_generations_per_prompt: int = Field(8, ge=1)
    """Replies per prompt: the size of a group."""
    adv_estimator: AdvantageEstimatorConfig = AdvantageEstimatorConfig()
    """How rewards become advantages."""
    advantage_clip_low: float | None = Field(None, le=0)
    """Advantages below this are raised to it; null means no bound."""
    advantage_clip_high: float | None = Field(None, ge=0)
    """Advantages above this are lowered to it; null means no bound."""
    reward_scaling: RewardScalingConfig = RewardScalingConfig()
    """Clamps rewards to a range, and maps that to another."""
    reward_shaping: RewardShapingConfig = RewardShapingConfig()
    """Penalties for long replies, after scaling."""
    overlong_filtering: bool = False
    """Leave truncated replies out of the loss. They still count in their group's baseline."""
    seq_logprob_error_threshold: float | None = Field(None, gt=1)
    """Leave out of the loss each reply whose own `token_mult_prob_error` is above this."""
    use_dynamic_sampling: bool = False
    """Drop groups whose rewards are all equal, and draw more until the batch is full."""
    dynamic_sampling_max_gen_batches: int = Field(10, ge=1)
    """The most draws of prompts that dynamic sampling makes in a step. It then trains on the groups that it has."""
    batch_multiplier: float = Field(1.0, ge=1)
    """Each draw of dynamic sampling has this many times `num_prompts_per_step` prompts."""
    max_rollout_turns: int = Field(1, ge=1)
    """The most replies in one episode with tools, an environment or an agent. With an agent, the default is 32."""
    async_grpo: AsyncGrpoConfig = AsyncGrpoConfig()
    """Overlapping generation with training."""

    @model_validator(mode="after")
    def _refuse_unused_settings(self) -> Self:
        if not self.use_dynamic_sampling:
            self.refuse_changed("dynamic_sampling_max_gen_batches", "batch_multiplier", unless="dynamic sampling is on")
        elif self.num_generations_per_prompt == 1:
            raise ValueError("`use_dynamic_sampling` needs `num_generations_per_prompt` above 1")
        if self.adv_estimator.name == "gdpo" and (self.reward_scaling.enabled or self.reward_shaping.enabled):
            raise ValueError("gdpo works on each function's own scores, so reward scaling and shaping can't apply")
        return self

    @property
    def rows_per_step(self) -> int:
        return self.num_prompts_per_step

    @property
    def prompts_per_draw(self) -> int:
        return math.ceil(self.num_prompts_per_step * self.batch_multiplier)

    @property
    def max_samples_per_step(self) -> int:
        samples = self.num_prompts_per_step * self.num_generations_per_prompt
        draws = self.dynamic_sampling_max_gen_batches if self.use_dynamic_sampling else 1
        return math.ceil(samples * self.batch_multiplier) * draws

    @property
    def lag(self) -> int:
        return self.async_grpo.lag if self.async_grpo.enabled else 0
