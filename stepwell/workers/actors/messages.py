"""What the driver and the models' workers tell each other, in types that import no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stepwell.dataplane.weights import FingerprintKind, Version

Resident = Literal["nothing", "weights", "all"]
"""What a worker has on its GPU. `all` adds a trainer's optimizer state, or a generator's KV cache."""


class GroupRequest(NamedTuple):
    """A group to generate: a row of the dataset, and a seed for each reply."""

    group: int
    row: int
    seeds: Sequence[int]


@dataclass(frozen=True)
class Receipt:
    """The trainer's version, and the update that led to it unless it was loaded."""

    version: Version
    fingerprint_kind: FingerprintKind
    batch_digest: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    usage: dict[str, float] = field(default_factory=dict, compare=False)
    """This rank's speed and memory, under the metrics' full names."""
