"""Imports and calls the user's environments and tools."""

import asyncio
import inspect
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from stepwell.environments.functions import import_source
from stepwell.errors import BadInput, RewardRaised


def import_named(spec: str, key: str, modules: dict[str, ModuleType]) -> Any:
    """`modules` holds what was imported so far, so that two names in one file share its state."""
    source, _, name = spec.rpartition(":")
    if not source or not name.isidentifier():
        raise BadInput(f"{key}: write file.py:NAME or package.module:NAME, not {spec!r}.")
    if source.endswith(".py") and not Path(source).is_file():
        raise BadInput(f"{key}: there is no file {source}. Paths start at the recipe that names them.")
    if source not in modules:
        modules[source] = import_source(source, key)
    if not callable(found := getattr(modules[source], name, None)):
        raise BadInput(f"{key}: {source} has no {name}. Define it there.")
    return found


def finished(result: Any) -> Any:
    """So that plain and async functions both work."""
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def call_user(function: Callable[..., Any], where: str, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return finished(function(*args, **kwargs))
    except (Exception, SystemExit) as error:
        assert error.__traceback__
        trace = "".join(traceback.format_exception(type(error), error, error.__traceback__.tb_next)).rstrip()
        raise RewardRaised(f"{function.__qualname__} raised {type(error).__name__} on {where}\n{trace}") from None
