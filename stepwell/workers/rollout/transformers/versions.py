"""The sets of weights that the generator holds."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from stepwell.workers.rollout.transformers.prefix_cache import Node
from stepwell.workers.rollout.transformers.runner import ModelRunner


@dataclass(eq=False)
class _Version:
    root: Node = field(default_factory=Node)
    tensors: list[Tensor] = field(default_factory=list)
    """References to the runner's own tensors, once the version has been kept."""


class WeightVersions:
    """The weights in use and the kept ones, each with its tree in the prefix cache. `drop_cache` frees such a tree."""

    def __init__(self, runner: ModelRunner, drop_cache: Callable[[Node], None]) -> None:
        self._runner, self._drop_cache = runner, drop_cache
        self._current = _Version()
        self._kept: dict[int, _Version] = {}

    @property
    def root(self) -> Node:
        return self._current.root

    def keep(self, name: int) -> None:
        self.drop(name)
        self._current.tensors = self._runner.trained()
        self._kept[name] = self._current

    def use(self, name: int) -> None:
        if (version := self._kept[name]) is not self._current:
            self._runner.use(version.tensors)
            self._switch(version)

    def drop(self, name: int) -> None:
        if version := self._kept.pop(name, None):
            self._release(version)

    def replace(self) -> None:
        """Begins a new version. The runner is then given its weights."""
        if self._current in self._kept.values():
            self._runner.detach()
        self._switch(_Version())

    def clear(self) -> None:
        """Forgets the kept weights and every cache."""
        for name in list(self._kept):
            self.drop(name)
        self._switch(_Version())

    def _switch(self, version: _Version) -> None:
        previous, self._current = self._current, version
        self._release(previous)

    def _release(self, version: _Version) -> None:
        if version is not self._current and version not in self._kept.values():
            self._drop_cache(version.root)
