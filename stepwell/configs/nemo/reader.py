"""Reads a NeMo RL recipe: its `defaults:`, `_override_` and interpolations."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stepwell.configs.yaml_values import check_interpolations, first_line, read_yaml
from stepwell.errors import BadInput

_RESOLVERS: dict[str, Callable[[Any, Any], Any]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "max": lambda a, b: max(a, b),
}


def read(file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values under dotted keys, and apart from them those that can't be resolved, as they are written."""
    settings = _with_defaults(file, ())
    if not isinstance(settings.get("grpo"), dict) or not isinstance(settings.get("policy"), dict):
        raise BadInput(f"{file}: is not a NeMo RL GRPO recipe, which has the sections `grpo:` and `policy:`.")
    check_interpolations(settings, str(file))
    values: dict[str, Any] = {}
    unresolved: dict[str, Any] = {}

    def walk(node: DictConfig, written: dict[str, Any], prefix: str) -> None:
        for key, text in written.items():
            try:
                value = node[key]
                if isinstance(value, DictConfig) and isinstance(text, dict):
                    walk(value, text, f"{prefix}{key}.")
                else:
                    values[f"{prefix}{key}"] = OmegaConf.to_object(value) if OmegaConf.is_config(value) else value
            except (OmegaConfBaseException, RecursionError):
                unresolved[f"{prefix}{key}"] = text

    added = [name for name in _RESOLVERS if not OmegaConf.has_resolver(name)]
    for name in added:
        OmegaConf.register_resolver(name, _RESOLVERS[name])
    try:
        walk(OmegaConf.create(settings), settings, "")
    except OmegaConfBaseException as error:
        raise BadInput(f"{file}: {first_line(error)}") from None
    finally:
        for name in added:  # the registry is global, and our own recipes have no such resolvers
            OmegaConf.clear_resolver(name)
    return values, unresolved


def _with_defaults(file: Path, chain: tuple[Path, ...]) -> dict[str, Any]:
    if file.resolve() in chain:
        raise BadInput(f"`defaults:` goes in a circle: {' -> '.join(map(str, (*chain, file)))}")
    own = read_yaml(file)
    if not isinstance(own, dict):
        raise BadInput(f"{file}: is not a NeMo RL recipe, which is a map of sections.")
    parents, merged = own.pop("defaults", None) or [], dict[str, Any]()
    for name in parents if isinstance(parents, list) else [parents]:
        if not (parent := file.parent / str(name)).is_file():
            raise BadInput(f"{file}: defaults: there is no file {parent}. Convert the recipe where its parents are.")
        merged = _merge(merged, _with_defaults(parent, (*chain, file.resolve())))
    settings: dict[str, Any] = _merge(merged, own)
    return settings


def _merge(base: Any, new: Any) -> Any:
    if not isinstance(new, dict):
        return new
    kept = base if isinstance(base, dict) and not new.get("_override_") else {}
    return kept | {key: _merge(kept.get(key), value) for key, value in new.items() if key != "_override_"}
