"""A recipe's layers, and the algorithm that they choose. Naming a section chooses it, and `null` takes that back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepwell.configs import schema
from stepwell.configs.yaml_values import Key


@dataclass(frozen=True)
class Layer:
    """One source of settings. Later layers win."""

    label: str
    folder: Path
    keys: frozenset[Key]
    is_by_hand: bool = True
    """False for a whole recipe, such as a stored one or the run form's, which spells out every default."""
    nulls: frozenset[str] = frozenset()
    """The sections that it sets to null."""
    run: str | None = None
    """For a stored recipe, its run's folder, quoted for a shell."""


def merge(base: Any, new: Any) -> Any:
    """Maps merge; everything else replaces. A section whose lines are all commented out changes nothing."""
    if isinstance(base, dict) and isinstance(new, dict):
        return base | {key: merge(base.get(key), value) for key, value in new.items()}
    return base if isinstance(base, dict) and new is None else new


def nulls_in(settings: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(name for name in schema.ALGORITHM_OF if name in settings and settings[name] is None)


def algorithm_in(settings: Mapping[str, Any]) -> str:
    """The algorithm of settings that have at most one."""
    return next((name for name in ("sft", "dpo") if settings.get(name) is not None), "grpo")


def dropped_by(nulls: frozenset[str]) -> set[str]:
    """`grpo: null` takes the sections that stand beside `grpo` with it."""
    return {name for name, algorithm in schema.ALGORITHM_OF.items() if nulls & {name, algorithm}}


def choose_algorithm(settings: dict[str, Any], layers: Sequence[Layer]) -> str | None:
    """Leaves the chosen algorithm's sections in `settings`, with their defaults. Returns the error if there are two."""
    named: dict[str, Layer] = {}
    for layer in layers:
        named = {name: each for name, each in named.items() if name not in dropped_by(layer.nulls)}
        for name in schema.ALGORITHM_OF:
            if name not in layer.nulls and any(key[0] == name for key in layer.keys):
                named.setdefault(name, layer)
    for name, defaults in schema.optional_defaults().items():
        if isinstance(settings.get(name), dict):
            settings[name] = merge(defaults, settings[name])
    if not named and (run := layers[0].run) and (old := {"sft", "dpo"} & {key[0] for key in layers[0].keys}):
        return keeps_its_algorithm(run, old.pop(), "grpo")
    first, *others = named or ["grpo"]
    if second := next((name for name in others if schema.ALGORITHM_OF[name] != schema.ALGORITHM_OF[first]), None):
        return _conflict(first, named[first], second, named[second])
    if schema.ALGORITHM_OF[first] != "grpo":
        for name in schema.ALGORITHM_OF.keys() - {first}:
            settings.pop(name, None)
    return None


def keeps_its_algorithm(run: str, old: str, new: str) -> str:
    """The error for a resumed run or a fork with another algorithm. `run` is the folder, quoted for a shell."""
    return (
        f"{run} trains with {old}, and neither `resume` nor `fork` can change that. To go on from its model with "
        f"{new}, start a new run from a recipe for {new}:\n  stepwell train RECIPE policy.model_name={run}"
    )


def _conflict(first: str, earlier: Layer, second: str, later: Layer) -> str:
    old, new = schema.ALGORITHM_OF[first], schema.ALGORITHM_OF[second]
    problem = f"{later.label}: `{second}` can't stand beside `{first}`"
    rule = "A recipe has one algorithm: grpo (with loss_fn and distillation), sft or dpo."
    if earlier is later:
        return f"{problem}. {rule} Remove one of them, or train them as two stages."
    twins = (".".join((old, *key[1:])) for key in sorted(later.keys) if key[0] == second and key[1:])
    twin = next(filter(dict(schema.fields()).__contains__, twins), None)
    hint = f" Did you mean {twin}?" if twin else ""
    if earlier.run:
        return f"{problem}.{hint} {keeps_its_algorithm(earlier.run, old, new)}"
    switch = f"To train with {new} instead, add `{old}: null` to the recipe, or pass {old}=null."
    return f"{problem}, which {earlier.label} has. {rule}{hint} {switch}"
