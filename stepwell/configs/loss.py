"""The `loss_fn` section, and the settings of the other algorithms' losses."""

from typing import Literal, Self

from pydantic import Field, model_validator

from stepwell.configs.base import Section


class LossConfig(Section):
    """The clipped policy-gradient loss."""

    ratio_clip_min: float = Field(0.2, ge=0, le=1)
    """PPO's lower clip range: the probability ratio is clipped at 1 minus this value."""
    ratio_clip_max: float = Field(0.2, ge=0)
    """PPO's upper clip range: the probability ratio is clipped at 1 plus this value."""
    ratio_clip_c: float | None = Field(None, gt=1)
    """Dual-clip PPO: the cap on the probability ratio where the advantage is negative; null means none."""
    sequence_level_importance_ratios: bool = False
    """GSPO: each token takes its reply's geometric mean ratio. Needs `token_level_loss: false`."""
    use_cispo: bool = False
    """CISPO: the clipped ratio only weighs each token's logprob, so that clipped tokens still have a gradient."""
    disable_ppo_ratio: bool = False
    """Plain REINFORCE, with no ratio and no clip."""
    reference_policy_kl_penalty: float = Field(0.0, ge=0)
    """Weight of the KL divergence from the starting model. At 0 no reference model is loaded."""
    reference_policy_kl_type: Literal["k1", "k2", "k3"] = "k3"
    """The estimator of the KL divergence from the reference model."""
    use_kl_in_reward: bool = False
    """Subtract the KL penalty from each token's advantage, not add it to the loss. For `reinforce_plus_plus`."""
    token_level_loss: bool = True
    """Average the loss over all tokens of the optimizer batch; false averages within each reply first."""
    tokens_per_reply: int | None = Field(None, ge=1)
    """Dr. GRPO: count every reply as this many tokens when averaging the loss, whatever its length."""
    use_importance_sampling_correction: bool | None = None
    """Weigh each token by its old-policy over its sampler probability; null means yes with async or vLLM."""
    truncated_importance_sampling_type: Literal["tis", "icepop", "seq-mask-tis"] | None = None
    """Out-of-range importance weights: tis (or null) clamps, icepop zeroes, seq-mask-tis zeroes whole replies."""
    truncated_importance_sampling_ratio: float | None = Field(None, gt=0)
    """The upper bound on importance-sampling weights; null means none."""
    truncated_importance_sampling_ratio_min: float | None = Field(None, ge=0)
    """The lower bound on importance-sampling weights; null means none."""

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        low, high = self.truncated_importance_sampling_ratio_min, self.truncated_importance_sampling_ratio
        if self.truncated_importance_sampling_type and low is None and high is None:
            raise ValueError("should have `truncated_importance_sampling_ratio` for its type to apply")
        if low is not None and high is not None and low > high:
            raise ValueError("should have `truncated_importance_sampling_ratio_min` below the ratio itself")
        switches = ("sequence_level_importance_ratios", "use_cispo", "disable_ppo_ratio")
        forms = [key for key in switches if getattr(self, key)]
        if len(forms) > 1 or (self.ratio_clip_c and (self.use_cispo or self.disable_ppo_ratio)):
            raise ValueError(f"`{forms[0]}` and `{[*forms, 'ratio_clip_c'][1]}` are different losses: choose one")
        if self.sequence_level_importance_ratios and self.token_level_loss:
            raise ValueError("`sequence_level_importance_ratios` needs `token_level_loss: false`")
        if self.tokens_per_reply and not self.token_level_loss:
            raise ValueError("`tokens_per_reply` needs `token_level_loss: true`")
        if self.use_kl_in_reward and not self.reference_policy_kl_penalty:
            raise ValueError("`use_kl_in_reward` needs a `reference_policy_kl_penalty` above 0")
        if self.disable_ppo_ratio:
            self.refuse_changed("ratio_clip_min", "ratio_clip_max", unless="`disable_ppo_ratio` is false")
        return self


class SftLoss(Section):
    """The mean negative logprob of the trained tokens, as a commit stores it."""

    algorithm: Literal["sft"]


class DpoLoss(Section):
    """The settings of the `dpo` section that decide its loss, as a commit stores them."""

    algorithm: Literal["dpo"]
    reference_policy_kl_penalty: float
    preference_average_log_probs: bool
    preference_loss_weight: float
    sft_loss_weight: float
    sft_average_log_probs: bool
