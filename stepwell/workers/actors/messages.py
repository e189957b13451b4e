"""What the driver and the models' workers tell each other, in types that import no torch."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stepwell.dataplane.weights import FingerprintKind, Version

Resident = Literal["nothing", "weights", "all"]
"""What a worker has on its GPU. `all` adds a trainer's optimizer state, or a generator's KV cache."""


class EpisodeReport(NamedTuple):
    """What the user should hear of a draw of episodes."""

    failures: int
    first_failure: str
    inexact: str | None


@dataclass(frozen=True)
class Receipt:
    """The trainer's version, and the update that led to it unless it was loaded."""

    version: Version
    fingerprint_kind: FingerprintKind
    batch_digest: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    usage: dict[str, float] = field(default_factory=dict, compare=False)
    """This rank's speed and memory, under the metrics' full names."""
