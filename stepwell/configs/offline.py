"""The `sft` and `dpo` sections: the algorithms whose replies come from the data, and not from the policy."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from stepwell.configs.algorithm import AlgorithmConfig
from stepwell.configs.loss import DpoLoss, SftLoss


class OfflineConfig(AlgorithmConfig):
    """What SFT and DPO have in common."""

    replies_per_row: ClassVar[int]

    batch_size: int = Field(ge=1)
    max_num_steps: int = Field(100, ge=1)
    """Steps to train. The data repeats, newly shuffled, until this is reached."""

    @property
    def rows_per_step(self) -> int:
        return self.batch_size

    @property
    def max_samples_per_step(self) -> int:
        return self.batch_size * self.replies_per_row


class SftConfig(OfflineConfig):
    """Supervised fine-tuning: batch size, run length and validation."""

    section: ClassVar[str] = "sft"
    replies_per_row: ClassVar[int] = 1

    batch_size: int = Field(32, ge=1)
    """Rows in an SFT step's batch."""

    @property
    def loss(self) -> SftLoss:
        return SftLoss(algorithm="sft")


class DpoConfig(OfflineConfig):
    """Direct preference optimization: batch size, loss, run length and validation."""

    section: ClassVar[str] = "dpo"
    replies_per_row: ClassVar[int] = 2

    batch_size: int = Field(16, ge=1)
    """Pairs in a DPO step's batch."""
    reference_policy_kl_penalty: float = Field(0.1, gt=0)
    """DPO's beta, which scales the log-ratios of the policy to the starting model."""
    preference_average_log_probs: bool = False
    """Divide each reply's log-ratio by its number of trained tokens."""
    preference_loss_weight: float = Field(1.0, ge=0)
    """The weight of the preference loss."""
    sft_loss_weight: float = Field(0.0, ge=0)
    """The weight of an SFT term on the chosen reply: the negative sum of its logprobs."""
    sft_average_log_probs: bool = False
    """In the SFT term, take the mean of the chosen reply's logprobs, not their sum."""

    @model_validator(mode="after")
    def _refuse_unused_terms(self) -> Self:
        if not self.sft_loss_weight:
            self.refuse_changed("sft_average_log_probs", unless="`sft_loss_weight` is above 0")
            if not self.preference_loss_weight:
                raise ValueError("should have `preference_loss_weight` or `sft_loss_weight` above 0")
        return self

    @property
    def loss(self) -> DpoLoss:
        return DpoLoss(algorithm="dpo", **self.model_dump(include=set(DpoLoss.model_fields)))
