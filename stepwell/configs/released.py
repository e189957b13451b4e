"""Settings in a form that stays the same when a release adds keys, for the digests that stored runs hold."""

from functools import cache
from pathlib import Path
from typing import Any

from stepwell.configs.base import Section
from stepwell.configs.recipe import Recipe


def stable_settings(recipe: Recipe) -> dict[str, Any]:
    """`recipe.public()`, less the keys that format 1 lacked and that are at their defaults.

    So the default of a new key must mean what runs did before that key existed.
    """
    settings: dict[str, Any] = _without_new_defaults(recipe, recipe.public(), "")
    return settings


def _without_new_defaults(value: Any, dumped: Any, prefix: str) -> Any:
    if isinstance(value, tuple):
        return [_without_new_defaults(item, each, prefix) for item, each in zip(value, dumped, strict=True)]
    if not isinstance(value, Section):
        return dumped
    kept = {}
    for name, field in type(value).model_fields.items():
        key, item = prefix + name, getattr(value, name)
        if key in _format_1_keys() or item != field.get_default(call_default_factory=True):
            kept[name] = _without_new_defaults(item, dumped[name], f"{key}.")
    return kept


@cache
def _format_1_keys() -> frozenset[str]:
    return frozenset(Path(__file__).with_name("format-1-keys.txt").read_text().split())
