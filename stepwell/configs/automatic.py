"""The settings whose default is chosen for the hardware."""

from collections.abc import Mapping
from functools import reduce
from operator import attrgetter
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


def released_choices(stored_recipe: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 stored every setting. Its runs keep these, which the shipped recipes of that time spelt out."""
    return {
        key: reduce(lambda section, name: section.get(name, {}), key.split("."), stored_recipe) or default
        for key, default in RELEASED_DEFAULTS.items()
    }


def left_open(recipe: Section) -> list[str]:
    """The keys whose values `recipe` leaves to the hardware."""
    return [key for key in (REPLICAS, BATCH_SIZE, CHECKPOINTING, OFFLOAD) if attrgetter(key)(recipe) is None]


def with_defaults(section: S, defaults: Mapping[str, Any]) -> S:
    """A copy, not validated, in which each dotted key that was null or not given has its value in `defaults`."""
    for key, value in defaults.items():
        name, _, rest = key.partition(".")
        if rest:
            section = section.model_copy(update={name: with_defaults(getattr(section, name), {rest: value})})
        elif getattr(section, name) is None or name not in section.model_fields_set:
            section = section.model_copy(update={name: value})
    return section
