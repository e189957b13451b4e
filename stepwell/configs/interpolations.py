"""Resolves a recipe's `${...}`, within limits on what they may expand to."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any
from weakref import WeakSet

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor

from stepwell.configs.yaml_values import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MUCH, Key, first_line
from stepwell.errors import BadInput

MAX_REFERENCES = 5_000

_PATCH_LOCK = threading.Lock()


class _LimitExceeded(BaseException):
    """Not an `Exception`, which OmegaConf would wrap and `oc.select` would swallow."""


class _Budget:
    def __init__(self) -> None:
        self._values = self._characters = 0

    def spend(self, values: int, characters: int) -> None:
        self._values, self._characters = self._values + values, self._characters + characters
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise _LimitExceeded(TOO_MUCH)

    def spend_on(self, value: Any, depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise _LimitExceeded(TOO_DEEP)
        value = OmegaConf.to_container(value) if OmegaConf.is_config(value) else value
        if isinstance(value, dict | list | tuple):
            self.spend(1, sum(len(str(name)) for name in value) if isinstance(value, dict) else 0)
            for item in value.values() if isinstance(value, dict) else value:
                self.spend_on(item, depth + 1)
        else:
            self.spend(1, value.bit_length() // 3 if isinstance(value, int) else len(str(value)))


def resolve(settings: dict[str, Any], label: str) -> tuple[dict[str, Any], dict[Key, str]]:
    """The settings, and the reason for each one that can't be resolved and so stays as it is written.

    Raises `OmegaConfBaseException` for a `${` that can't be parsed.
    """
    budget, failures, current = _Budget(), dict[Key, str](), Key()

    def walk(parent: Any, slot: str | int, written: Any, key: Key) -> Any:
        nonlocal current
        current = key
        if isinstance(written, dict):
            return {name: walk(parent[slot], name, item, (*key, name)) for name, item in written.items()}
        if isinstance(written, list):
            return [walk(parent[slot], index, item, (*key, str(index))) for index, item in enumerate(written)]
        try:
            value = parent[slot]
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
                _Budget().spend_on(value, len(key))
        except (OmegaConfBaseException, RecursionError) as error:
            is_too_deep = "maximum recursion depth" in str(error)
            failures[key] = f"{TOO_DEEP}, or refers to itself." if is_too_deep else first_line(error)
            return written
        return value

    try:
        for name, section in settings.items():
            current = (name,)
            budget.spend_on(section, 1)
        try:
            config = OmegaConf.create(settings)
        except RecursionError:
            raise BadInput(f"{label}: a ${{...}} {TOO_DEEP}.") from None
        with _enforce_budget(budget):
            return {name: walk(config, name, item, (name,)) for name, item in settings.items()}, failures
    except _LimitExceeded as problem:
        remedy = "Each ${...} counts with all that it stands for, every time that it is used."
        raise BadInput(f"{label}: {'.'.join(current):.200}: {problem}. {remedy}") from None


@contextmanager
def _enforce_budget(budget: _Budget) -> Iterator[None]:
    """Patches OmegaConf's internal visitor to charge each `${...}` to the budget.

    OmegaConf has neither a limit nor a public hook, and `${a.${b}}` can't be followed without evaluating it.
    """
    thread, references, texts_begun = threading.get_ident(), count(1), WeakSet[GrammarVisitor]()

    def visit(visitor: GrammarVisitor, ctx: Any) -> Any:
        if threading.get_ident() != thread:
            return original(visitor, ctx)
        if next(references) > MAX_REFERENCES:
            raise _LimitExceeded(f"expands past the limit of {MAX_REFERENCES:,} references")
        if visitor not in texts_begun:  # a text is parsed anew, by a new visitor, each time that it is used
            texts_begun.add(visitor)
            budget.spend(0, ctx.start.getInputStream().size)
        budget.spend_on(result := original(visitor, ctx))
        return result

    with _PATCH_LOCK:
        original = GrammarVisitor.visitInterpolation
        GrammarVisitor.visitInterpolation = visit  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            GrammarVisitor.visitInterpolation = original  # type: ignore[method-assign]
