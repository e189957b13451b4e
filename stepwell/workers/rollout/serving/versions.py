"""The versions of the policy that one generator holds."""

from collections.abc import Callable
from itertools import count

from stepwell.dataplane.weights import Version
from stepwell.workers.rollout.protocol import GeneratorBackend


class HeldVersions:
    """Versions with equal weights, as after a step with no signal, share one copy of them."""

    def __init__(self, backend: GeneratorBackend, loaded: Version) -> None:
        self._backend, self._names = backend, count()
        self._versions = {loaded.number: loaded}
        self._kept: dict[str, int] = {}
        """The backend's name for each kept set of weights, by fingerprint."""
        self._in_use: str | None = loaded.fingerprint
        self._keep_from: int | None = None

    def all(self) -> set[Version]:
        return set(self._versions.values())

    def is_in_use(self, version: Version) -> bool:
        return version.fingerprint == self._in_use

    def adopt(self, version: Version, keep_from: int | None) -> bool:
        """Takes the version if its weights are here. Later loads keep the versions from `keep_from` on, or none."""
        self._keep_from = keep_from
        if is_here := self.is_in_use(version) or version.fingerprint in self._kept:
            self._versions = self._wanted() | {version.number: version}
        return is_here

    def use(self, version: Version) -> None:
        if version not in self.all():
            raise RuntimeError(f"the generator does not hold {version}")
        if not self.is_in_use(version):
            self._keep_what_is_held()
            self._backend.use_weights(self._kept[version.fingerprint])
            self._in_use = version.fingerprint

    def load(self, version: Version, load: Callable[[], None]) -> None:
        if version not in self.all():
            self._versions = {number: each for number, each in self._wanted().items() if number != version.number}
            self._keep_what_is_held()
            self._in_use = None  # a load that fails halfway leaves a mixture
            load()
            self._in_use, self._versions = version.fingerprint, self._versions | {version.number: version}

    def clear(self) -> None:
        self._versions, self._in_use = {}, None
        self._keep_what_is_held()

    def _wanted(self) -> dict[int, Version]:
        first = self._keep_from
        return {number: each for number, each in self._versions.items() if first is not None and number >= first}

    def _keep_what_is_held(self) -> None:
        held = {version.fingerprint for version in self._versions.values()}
        for fingerprint in self._kept.keys() - held:
            self._backend.drop_weights(self._kept.pop(fingerprint))
        if self._in_use and self._in_use in held and self._in_use not in self._kept:
            self._kept[self._in_use] = name = next(self._names)
            self._backend.keep_weights(name)
