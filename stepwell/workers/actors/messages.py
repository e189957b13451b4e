"""What the driver and the models' workers tell each other, in types that import no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stepwell.dataplane.weights import Version


class GroupRequest(NamedTuple):
    """A group to generate: a row of the dataset, and a seed for each reply."""

    group: int
    row: int
    seeds: Sequence[int]


@dataclass(frozen=True)
class Receipt:
    """The trainer's version, and the update that led to it unless it was loaded."""

    version: Version
    batch_digest: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
