"""The settings whose default is chosen for the hardware."""

from collections.abc import Mapping
from typing import Any, TypeVar

from stepwell.configs.base import Section

S = TypeVar("S", bound=Section)

REPLICAS = "policy.generation.replicas"
BATCH_SIZE = "policy.generation.batch_size"
OFFLOAD = "policy.generation.colocated.offload"
WEIGHT_SYNC = "policy.generation.weight_sync"
CHECKPOINTING = "policy.activation_checkpointing"

RELEASED_DEFAULTS: dict[str, Any] = {REPLICAS: 1, BATCH_SIZE: 64, WEIGHT_SYNC: "data_plane", CHECKPOINTING: False}
"""What these settings were in release 0.1.0, which chose nothing."""


def with_defaults(section: S, defaults: Mapping[str, Any]) -> S:
    """A copy in which each dotted key of `defaults` has that value, if it was null. Nothing is validated."""
    for key, value in defaults.items():
        name, _, rest = key.partition(".")
        if rest:
            section = section.model_copy(update={name: with_defaults(getattr(section, name), {rest: value})})
        elif getattr(section, name) is None:
            section = section.model_copy(update={name: value})
    return section
