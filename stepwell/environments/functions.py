"""Imports the functions that a recipe names."""

import difflib
import importlib
import inspect
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ValidationError

from stepwell.configs.env import RewardConfig
from stepwell.configs.secrets import is_masked
from stepwell.environments import user_files
from stepwell.environments.built_in.base import BuiltIn
from stepwell.errors import BadInput

BUILT_IN_REWARDS = {
    "math": "stepwell.environments.math_reward:Math",
    "exact_match": "stepwell.environments.built_in.text:ExactMatch",
    "regex": "stepwell.environments.built_in.text:Regex",
    "multiple_choice": "stepwell.environments.built_in.choices:MultipleChoice",
    "format": "stepwell.environments.built_in.text:Format",
    "judge": "stepwell.environments.built_in.judge:Judge",
    "environment": "stepwell.environments.built_in.text:environment",
    "reasoning_gym": "stepwell.environments.built_in.gym:reasoning_gym",
    "ages": "stepwell.environments.ages:exact",
    "ages_partial": "stepwell.environments.ages:partial",
}
VERL_BATCH = {
    "data_sources": "data_source",
    "solution_strs": "solution_str",
    "ground_truths": "ground_truth",
    "extra_infos": "extra_info",
}
_OF_THE_SAMPLE = ("prompt", "prompts", "completion", "completions", "solution_str", "answer", "ground_truth")


def locate_reward(spec: str) -> tuple[str, str]:
    """The file or module, and the function's name. Imports nothing."""
    source, _, name = BUILT_IN_REWARDS.get(spec, spec).rpartition(":")
    if not source or not name.isidentifier():
        raise BadInput(
            f"env.rewards: {spec!r} is not a reward. Write file.py:function, "
            f"or one of the built-in names: {', '.join(BUILT_IN_REWARDS)}."
        )
    if source.endswith(".py") and not Path(source).is_file():
        raise BadInput(f"env.rewards: there is no file {source}. Paths start at the recipe that names them.")
    return source, name


def import_reward(spec: str, modules: dict[str, ModuleType]) -> Callable[..., Any]:
    """`modules` holds what was imported so far, so that two functions of one file share its state."""
    source, name = locate_reward(spec)
    if source not in modules:
        modules[source] = import_source(source, "env.rewards")
    function: object = getattr(modules[source], name, None)
    if not callable(function):
        known = [key for key, value in vars(modules[source]).items() if callable(value) and key[0] != "_"]
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)
        remedy = f"Did you mean {nearest[0]}?" if nearest else "Define it there."
        raise BadInput(f"env.rewards: {source} has no function {name}. {remedy}")
    return function


def with_args(reward: RewardConfig, found: Callable[..., Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function to call, and the fixed arguments to call it with."""
    label = f"reward {reward.function}"
    if is_masked(reward.args):
        raise BadInput(f"{label}: secrets in its `args` are not stored. Pass them again as overrides.")
    if reward.function in BUILT_IN_REWARDS and reward.completion_format != "auto":
        raise BadInput(f"{label}: `completion_format` is for your own functions. Remove it.")
    if isinstance(found, type) and issubclass(found, BuiltIn):
        _refuse_unknown(reward, list(found.model_fields))
        try:
            function: Any = found(**reward.args)
        except ValidationError as error:
            first = error.errors()[0]
            problem = "is not set" if first["type"] == "missing" else first["msg"].removeprefix("Value error, ")
            key = ".".join(map(str, ("args", *first["loc"])))
            raise BadInput(f"{label}: {key} {problem.removeprefix('Input ').removeprefix('String ')}.") from None
        return function, {}
    parameters = inspect.signature(found).parameters.values()
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        _refuse_unknown(reward, [p.name for p in parameters if p.name not in _OF_THE_SAMPLE])
    return found, dict(reward.args)


def _refuse_unknown(reward: RewardConfig, known: list[str]) -> None:
    if unknown := [name for name in reward.args if name not in known]:
        offer = f"It takes {', '.join(known)}" if known else "It takes none"
        raise BadInput(f"reward {reward.function}: unknown argument {unknown[0]!r} in `args`. {offer}.")


def import_source(source: str, key: str) -> ModuleType:
    """A file or a module that the setting `key` names."""
    try:
        return user_files.run_file(source) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        ours = (source, f"{source.replace('.', '/')}.py")
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(ours)]
        where = f", line {lines[-1]}" if lines else ""
        raise BadInput(f"{key}: can't import {source}{where}: {_why_not(error)}") from None


def _why_not(error: BaseException) -> str:
    if isinstance(error, ImportError) and (error.name or "").startswith(user_files.__name__):
        return "it has a relative import. Name it by its package, as package.module:NAME."
    remedy = ". Save it as UTF-8." if isinstance(error, SyntaxError) and "null bytes" in str(error) else ""
    return f"{type(error).__name__}: {error}{remedy}"
