"""What the driver and the models' workers tell each other, in types that import no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stepwell.dataplane.weights import Version


class Draw(NamedTuple):
    """A group to generate: a row of the dataset, and a seed for each reply."""

    group: int
    row: int
    seeds: Sequence[int]


@dataclass(frozen=True)
class Sample:
    """A prompt and one reply to it."""

    group: int
    """Samples of one group have the same prompt."""
    prompt_ids: Sequence[int]
    reply_ids: Sequence[int]
    sampler_logprobs: Sequence[float] | None = None
    """None means that the policy sampled it as it is now."""
    advantage: float | None = None
    """None means unscorable: the sample is out of the loss and of its denominators."""
    reference_logprobs: Sequence[float] | None = None
    """For the KL term."""
    is_generated: Sequence[bool] | None = None
    """For each reply token, whether it is the model's own and so is trained on. None means all."""


@dataclass(frozen=True)
class Receipt:
    """The trainer's version, and the update that led to it unless it was loaded."""

    version: Version
    batch_digest: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
