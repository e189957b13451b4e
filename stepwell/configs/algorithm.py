"""The `grpo` section, and the settings of one update."""

from typing import Literal, Self

from pydantic import Field, model_validator

from stepwell.configs.base import Section
from stepwell.configs.loss import LossConfig
from stepwell.configs.policy import OptimizerConfig, SamplingConfig


class AdvantageEstimatorConfig(Section):
    """How rewards become advantages."""

    name: Literal["grpo", "reinforce_plus_plus", "gdpo"] = "grpo"
    """The estimator."""
    normalize_rewards: bool = True
    """Divide by the group's standard deviation."""
    use_leave_one_out_baseline: bool = False
    """Leave each sample out of its own baseline."""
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
    """Whether to."""
    source_min: float = 0.0
    """The lower end of the first range."""
    source_max: float = 1.0
    """Its upper end."""
    target_min: float = 0.0
    """The lower end of the second range."""
    target_max: float = 1.0
    """Its upper end."""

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
    """Whether to."""
    max_response_length: int | None = Field(None, ge=1)
    """The length at which the whole penalty applies; null means the longest that the reply could have been."""
    overlong_buffer_length: int | None = Field(None, ge=1)
    """Over how many tokens before that the penalty grows from 0; null means a fifth of it."""
    overlong_buffer_penalty: float = Field(1.0, ge=0)
    """The whole penalty."""
    stop_properly_penalty_coef: float | None = Field(None, ge=0, le=1)
    """Instead, multiply a cut-off reply's reward by this, if it is positive."""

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
    """Collect the next batch while this one trains. Each batch then comes from the version before the latest."""
    max_trajectory_age_steps: int = Field(1, ge=1)
    """An upper bound on how many steps old a batch may be. Batches are always exactly one step old."""


class GrpoConfig(Section):
    """Batch shape, run length and validation."""

    num_prompts_per_step: int = Field(4, ge=1)
    """Prompts in a step's batch."""
    num_generations_per_prompt: int = Field(8, ge=1)
    """Replies per prompt: the size of a group."""
    max_num_steps: int = Field(30, ge=1)
    """Steps to train. The data repeats, newly shuffled, until this is reached."""
    max_num_epochs: int | None = Field(None, ge=1)
    """End earlier, with the step that completes this many passes over the data."""
    seed: int = 42
    """Decides the prompt order and every sampled token."""
    adv_estimator: AdvantageEstimatorConfig = AdvantageEstimatorConfig()
    """How rewards become advantages."""
    advantage_clip_low: float | None = Field(None, le=0)
    """No advantage is below this."""
    advantage_clip_high: float | None = Field(None, ge=0)
    """No advantage is above this."""
    reward_scaling: RewardScalingConfig = RewardScalingConfig()
    """Clamps rewards to a range, and maps that to another."""
    reward_shaping: RewardShapingConfig = RewardShapingConfig()
    """Penalties for long replies, after scaling."""
    overlong_filtering: bool = False
    """Replies that were cut off count in the baseline, but not in the loss."""
    seq_logprob_error_threshold: float | None = Field(None, gt=1)
    """Leave out of the loss each reply whose own `token_mult_prob_error` is above this."""
    use_dynamic_sampling: bool = False
    """Drop groups whose rewards are all equal, and draw more until the batch is full."""
    dynamic_sampling_max_gen_batches: int = Field(10, ge=1)
    """After this many draws, train on the groups that there are."""
    batch_multiplier: float = Field(1.0, ge=1)
    """Each draw has this many times `num_prompts_per_step` prompts."""
    max_rollout_turns: int = Field(1, ge=1)
    """The most replies in one conversation with `env.environment` or `env.tools`."""
    async_grpo: AsyncGrpoConfig = AsyncGrpoConfig()
    """Overlapping generation with training."""
    val_period: int = Field(0, ge=0)
    """Validate every this many steps; 0 means only at the start and the end."""
    val_at_start: bool = True
    """Validate before the first step."""
    val_at_end: bool = True
    """Validate after the last step."""
    max_val_samples: int | None = Field(None, ge=1)
    """Validate on only the first this many rows of each dataset."""
    val_num_generations_per_prompt: int = Field(1, ge=1)
    """Replies per validation prompt. One reply is greedy; several are sampled as in training."""
    stop_at_validation_metric: Literal["accuracy", "pass_k", "reward"] = "accuracy"
    """The validation metric that may end the run early."""
    stop_at_validation_threshold: float | None = None
    """End the run at the first validation where it is at least this."""

    @model_validator(mode="after")
    def _refuse_unused_settings(self) -> Self:
        if not self.use_dynamic_sampling:
            self.refuse_changed("dynamic_sampling_max_gen_batches", "batch_multiplier", unless="dynamic sampling is on")
        elif self.num_generations_per_prompt == 1:
            raise ValueError("`use_dynamic_sampling` needs `num_generations_per_prompt` above 1")
        if self.stop_at_validation_threshold is None:
            self.refuse_changed("stop_at_validation_metric", unless="`stop_at_validation_threshold` is set")
        elif not self.val_period:
            raise ValueError("`stop_at_validation_threshold` needs a `val_period`")
        if self.adv_estimator.name == "gdpo" and (self.reward_scaling.enabled or self.reward_shaping.enabled):
            raise ValueError("gdpo works on each function's own scores, so reward scaling and shaping can't apply")
        return self


class UpdateSettings(Section):
    """All that decides an update, besides the weights and the batch. Each commit stores it for replay."""

    optimizer: OptimizerConfig
    max_grad_norm: float | None
    loss: LossConfig
    sampling: SamplingConfig
    global_batch_size: int | None
    micro_batch_tokens: int
    logprob_chunk_size: int
    seq_logprob_error_threshold: float | None = None
    advantage_clip: tuple[float | None, float | None] = (None, None)
    """For advantages that the trainer finishes itself."""
