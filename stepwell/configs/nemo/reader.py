"""Reads a NeMo RL recipe: its `defaults:`, `_override_` and interpolations."""

import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from stepwell.configs.interpolations import resolve
from stepwell.configs.loader import MAX_FILES
from stepwell.configs.yaml_values import Key, first_line, read_yaml
from stepwell.errors import BadInput

_KINDS = ("grpo", "sft", "dpo", "distillation")
_RESOLVERS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv, "max": max}


def read(file: Path) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The algorithm's section, the values under dotted keys, and those that can't be resolved, as they are written."""
    settings = _with_defaults(file, (), [])
    kind = next((name for name in _KINDS if isinstance(settings.get(name), dict)), None)
    if not kind or not isinstance(settings.get("policy"), dict):
        raise BadInput(
            f"{file}: is not a NeMo RL GRPO recipe, nor one for SFT, DPO or distillation. Those have the section "
            "`policy:`, and one of `grpo:`, `sft:`, `dpo:` and `distillation:`."
        )
    added = [name for name in _RESOLVERS if not OmegaConf.has_resolver(name)]
    for name in added:
        OmegaConf.register_resolver(name, _on_numbers(_RESOLVERS[name]))
    try:
        resolved, failures = resolve(settings, str(file))
    except OmegaConfBaseException as error:
        raise BadInput(f"{file}: {first_line(error)}") from None
    finally:
        for name in added:  # the registry is global, and our own recipes have no such resolvers
            OmegaConf.clear_resolver(name)
    failed = {key[:length] for key in failures for length in range(1, len(key) + 1)}
    values: dict[str, Any] = {}
    unresolved: dict[str, Any] = {}

    def flatten(value: Any, written: Any, key: Key) -> None:
        if isinstance(written, dict):
            for name, item in written.items():
                flatten(value[name], item, (*key, name))
        elif key in failed:
            unresolved[".".join(key)] = written
        else:
            values[".".join(key)] = value

    flatten(resolved, settings, ())
    return kind, values, unresolved


def _on_numbers(operation: Any) -> Callable[[Any, Any], Any]:
    """Text or a list times a number would take any amount of memory, and so would a number squared again and again."""

    def resolver(a: Any, b: Any) -> Any:
        if not all(isinstance(each, int | float) and abs(each) < 1e100 for each in (a, b)):
            raise TypeError("takes two numbers")
        return operation(a, b)

    return resolver


def _with_defaults(file: Path, chain: tuple[Path, ...], read_so_far: list[Path]) -> dict[str, Any]:
    if file.resolve() in chain:
        raise BadInput(f"`defaults:` goes in a circle: {' -> '.join(map(str, (*chain, file)))}")
    if len(read_so_far) == MAX_FILES:
        raise BadInput(f"{read_so_far[0]}: `defaults:` expands past the limit of {MAX_FILES} files.")
    read_so_far.append(file)
    own = read_yaml(file)
    if not isinstance(own, dict):
        raise BadInput(f"{file}: is not a NeMo RL recipe, which is a map of sections.")
    parents, merged = own.pop("defaults", None) or [], dict[str, Any]()
    for name in parents if isinstance(parents, list) else [parents]:
        if not (parent := file.parent / str(name)).is_file():
            raise BadInput(f"{file}: defaults: there is no file {parent}. Convert the recipe where its parents are.")
        merged = _merge(merged, _with_defaults(parent, (*chain, file.resolve()), read_so_far))
    settings: dict[str, Any] = _merge(merged, own)
    return settings


def _merge(base: Any, new: Any) -> Any:
    if not isinstance(new, dict):
        return new
    kept = base if isinstance(base, dict) and not new.get("_override_") else {}
    return kept | {key: _merge(kept.get(key), value) for key, value in new.items() if key != "_override_"}
