"""The `distillation` section, which stands beside `grpo`."""

from pydantic import Field

from stepwell.configs.base import Section
from stepwell.configs.policy import ParallelConfig


class DistillationConfig(Section):
    """On-policy distillation: a teacher scores the tokens that the policy sampled."""

    teacher: str | None = Field(None, min_length=1)
    """The teacher, named like `policy.model_name`. It may be null if each dataset of a mixture has its own."""
    weight: float = Field(1.0, gt=0)
    """Each token's advantage gains this many times the teacher's logprob less the policy's."""
    parallel: ParallelConfig = ParallelConfig()
    """How the teachers are sharded over ranks."""
