"""Imports and calls the rewards, tools and environments that a recipe names."""

import asyncio
import difflib
import importlib
import inspect
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from stepwell.environments import user_files
from stepwell.errors import BadInput, RewardRaised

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


def locate_reward(spec: str) -> tuple[str, str]:
    """The file or module, and the function's name. Imports nothing."""
    usage = f"{spec!r} is not a reward. Write file.py:function, or one of the built-in names: "
    return _locate(BUILT_IN_REWARDS.get(spec, spec), "env.rewards", usage + ", ".join(BUILT_IN_REWARDS))


def import_reward(spec: str, modules: dict[str, ModuleType]) -> Any:
    return import_named(":".join(locate_reward(spec)), "env.rewards", modules)


def import_named(spec: str, key: str, modules: dict[str, ModuleType], kind: str = "function") -> Any:
    """Imports what the setting `key` names. `modules` is a cache, so that two names in one file share its state."""
    source, name = _locate(spec, key, f"write file.py:NAME or package.module:NAME, not {spec!r}")
    if source not in modules:
        modules[source] = import_source(source, key)
    if not callable(found := getattr(modules[source], name, None)):
        known = [each for each, value in vars(modules[source]).items() if callable(value) and each[0] != "_"]
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)
        remedy = f"Did you mean {nearest[0]}?" if nearest else "Define it there."
        raise BadInput(f"{key}: {source} has no {kind} {name}. {remedy}")
    return found


def _locate(spec: str, key: str, usage: str) -> tuple[str, str]:
    source, _, name = spec.rpartition(":")
    if not source or not name.isidentifier():
        raise BadInput(f"{key}: {usage}.")
    if source.endswith(".py") and not Path(source).is_file():
        raise BadInput(f"{key}: there is no file {source}. Paths start at the recipe that names them.")
    return source, name


def import_source(source: str, key: str) -> ModuleType:
    """Imports a file or a module that the setting `key` names."""
    try:
        return user_files.run_file(source) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        ours = (source, f"{source.replace('.', '/')}.py")
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(ours)]
        where = f", line {lines[-1]}" if lines else ""
        raise BadInput(f"{key}: can't import {source}{where}: {_describe_import_error(error)}") from None


def _describe_import_error(error: BaseException) -> str:
    if isinstance(error, ImportError) and (error.name or "").startswith(user_files.__name__):
        return "it has a relative import. Name it by its package, as package.module:NAME."
    remedy = ". Save it as UTF-8." if isinstance(error, SyntaxError) and "null bytes" in str(error) else ""
    return f"{type(error).__name__}: {error}{remedy}"


def run_sync(result: Any) -> Any:
    """Runs a coroutine to its end and passes any other value through, so that plain and async functions both work."""
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def call_user(function: Callable[..., Any], where: str, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a method of the user's environment. An exception is retried, as a reward's is."""
    try:
        return run_sync(function(*args, **kwargs))
    except (Exception, SystemExit) as error:
        trace = user_traceback(error, __file__)
        raise RewardRaised(f"{function.__qualname__} raised {type(error).__name__} on {where}\n{trace}") from None


def user_traceback(error: BaseException, *callers: str) -> str:
    """The traceback, without its outermost frames in the files `callers`."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename in callers:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
