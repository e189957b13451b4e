"""Looks recipe keys up in the models: for defaults, for overrides and for error messages."""

import difflib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from stepwell.configs.base import Section
from stepwell.configs.recipe import Recipe

ALGORITHM_OF = {"grpo": "grpo", "loss_fn": "grpo", "distillation": "grpo", "sft": "sft", "dpo": "dpo"}
"""The sections that belong to one algorithm."""
OPTIONAL_SECTIONS = ("distillation", "sft", "dpo")


def section_of(field: FieldInfo) -> type[Section] | None:
    """The model of a field that is a section or a list of them."""
    for kind in (field.annotation, *get_args(field.annotation)):
        if isinstance(kind, type) and issubclass(kind, Section):
            return kind
    return None


def fields(model: type[Section] = Recipe, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every field under its dotted key, without list indices. A section precedes its fields."""
    for name, field in model.model_fields.items():
        yield prefix + name, field
        if section := section_of(field):
            yield from fields(section, f"{prefix}{name}.")


def defaults(model: type[Section] = Recipe) -> dict[str, Any]:
    """Every setting that has a default, so that `${...}` can refer to it."""
    found: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        if (section := section_of(field)) and get_origin(field.annotation) is None:
            found[name] = defaults(section)
        elif not field.is_required():
            value = field.get_default(call_default_factory=True)
            found[name] = list(value) if isinstance(value, tuple) else value
    return found


def optional_defaults() -> dict[str, dict[str, Any]]:
    """The defaults of each section that is null until a recipe names it."""
    return {name: defaults(model) for name in OPTIONAL_SECTIONS if (model := section_of(Recipe.model_fields[name]))}


def _without_indices(path: Sequence[str]) -> str:
    """A server's name is an index too."""
    parts = [*path[:2], *path[3:]] if tuple(path[:2]) == ("env", "mcp_servers") else path
    return ".".join(part for part in parts if not part.isdecimal())


def takes_text(path: Sequence[str]) -> bool:
    """Whether the setting is text, or an entry of a list or map of texts, where `8080` and `yes` stay as typed."""
    return _without_indices(path) in _keys_of(str, str | None) or (
        _without_indices(path[:-1]) in _keys_of(tuple[str, ...], dict[str, str])
    )


@cache
def _keys_of(*kinds: object) -> frozenset[str]:
    return frozenset(key for key, field in fields() if field.annotation in kinds)


def nearest_key(path: Sequence[str], algorithm: str) -> str | None:
    """The key that was probably meant: a misspelt sibling, or the same name in another section."""
    parent, _, name = _without_indices(path).rpartition(".")
    # Of other algorithms' sections, only the one that the key is in. The recipe's own comes first.
    owners = {key: ALGORITHM_OF.get(key.partition(".")[0]) if "." in key else None for key, _ in fields()}
    usable = [key for key, owner in owners.items() if owner in (None, algorithm) or key.startswith(f"{path[0]}.")]
    known = [key.rpartition(".") for key in sorted(usable, key=lambda key: key.rpartition(".")[0] != algorithm)]
    siblings = {leaf: "".join((head, dot, leaf)) for head, dot, leaf in known if head == parent}
    anywhere = {leaf: "".join((head, dot, leaf)) for head, dot, leaf in reversed(known)}
    name = _OTHER_NAMES.get(name, name.lower())
    if name in _BATCH_NAMES and algorithm != "grpo":
        name = "batch_size"
    for pool, cutoff in ((siblings, 0.75), (anywhere, 0.8), (siblings, 0.5)):
        if close := difflib.get_close_matches(name, pool, n=1, cutoff=cutoff):
            found, servers = pool[close[0]], "env.mcp_servers."
            is_in_server = len(path) > 3 and ".".join(path).startswith(servers)
            return found.replace(servers, f"{servers}{path[2] if is_in_server else 'NAME'}.")
    return None


# What other trainers call our settings, where spelling alone would not find them.
_OTHER_NAMES = {
    "learning_rate": "lr",
    "max_steps": "max_num_steps",
    "max_completion_length": "max_new_tokens",
    "num_generations": "num_generations_per_prompt",
    "num_train_epochs": "max_num_epochs",
    "max_length": "max_total_sequence_length",
    "beta": "reference_policy_kl_penalty",
    "teacher_model_name_or_path": "teacher",
}
_BATCH_NAMES = ("num_prompts_per_step", "per_device_train_batch_size")
