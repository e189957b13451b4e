"""Settings in a form that stays the same when a release adds keys, for the digests that stored runs hold."""

from functools import cache
from pathlib import Path
from typing import Any

from stepwell.configs.automatic import RELEASED_DEFAULTS
from stepwell.configs.base import Section
from stepwell.configs.recipe import Recipe


def stable_settings(recipe: Recipe) -> dict[str, Any]:
    """`recipe.public()`, less the keys that format 1 lacked and that are at their defaults.

    So the default of a new key must mean what runs did before that key existed. A default that has since become
    automatic is written as format 1 had it.
    """
    settings: dict[str, Any] = _without_new_defaults(recipe, recipe.public(), "")
    return settings


def _without_new_defaults(value: Any, dumped: Any, prefix: str) -> Any:
    if isinstance(value, tuple):
        return [_without_new_defaults(item, each, prefix) for item, each in zip(value, dumped, strict=True)]
    if not isinstance(value, Section):
        return dumped
    kept, order = {}, _format_1_keys()
    fields = type(value).model_fields
    for name in sorted(dumped, key=lambda name: order.get(prefix + name, len(order))):
        key, item = prefix + name, getattr(value, name)
        is_default = item == fields[name].get_default(call_default_factory=True)
        if is_default and key in RELEASED_DEFAULTS:
            kept[name] = RELEASED_DEFAULTS[key]
        elif key in order or not is_default:
            kept[name] = _without_new_defaults(item, dumped[name], f"{key}.")
    return kept


@cache
def _format_1_keys() -> dict[str, int]:
    """Each key's position, since a sweep's digest depends on their order too."""
    return {key: i for i, key in enumerate(Path(__file__).with_name("format-1-keys.txt").read_text().split())}
