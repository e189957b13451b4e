"""Decides the faults. A seed fixes what is drawn for the n-th moment of each kind. The machine decides the timing."""

import random
from collections import Counter
from collections.abc import Collection

from benchmarks.soak.scenarios import LAG
from benchmarks.soak.victims import RUNNERS, WORKERS

KINDS = {"kill": 11, "freeze": 5, "hang": 4}
"""SIGKILL; SIGSTOP, and SIGCONT within the deadlines; SIGSTOP for good."""

# A fault in a recovery begins another recovery. With these chances a burst ends after a few.
_CHANCES = {
    "start-up": (0.5, 0.3),
    "step": (0.8,),
    "checkpoint": (0.8,),
    "replacement": (0.4,),
    "replay": (0.4,),
    "export": (0.8,),
    "shutdown": (0.7, 0.4),
}
_WEIGHTS = dict.fromkeys((*WORKERS, "runner"), 4.0) | {"mooncake-master": 3, "supervisor": 2}
_WEIGHTS |= {"driver": 1.5, "mlflow": 2, "new-worker": 4}
_MOST_EXPOSED = {
    "checkpoint": ("trainer", "driver"),
    "export": ("trainer", "driver"),
    "replay": ("trainer", "scorer", "store"),
}


class RandomPlan:
    def __init__(self, seed: int, only: Collection[str] = ()) -> None:
        """`only` limits the victims, or the kinds, or both."""
        self._seed, self._counts = seed, Counter[str]()
        self._kinds = {kind: weight for kind, weight in KINDS.items() if kind in only} or KINDS
        self._victims = set(only) - set(KINDS)
        self._runners_spared_until = 0

    def aims(self, moment: str) -> list[random.Random]:
        """For a moment that has just begun, a source of randomness for each fault that it gets."""
        self._counts[moment] += 1
        sources = (random.Random(f"{self._seed} {moment} {self._counts[moment]} {i}") for i in range(2))
        return [rng for chance, rng in zip(_CHANCES[moment], sources, strict=False) if rng.random() < chance]

    def choose(self, rng: random.Random, moment: str, step: int, present: Collection[str]) -> tuple[str, str] | None:
        """A victim and a kind."""
        # An episode that loses its process twice is unscorable by design, so its batch gets time to finish.
        spared = RUNNERS if step < self._runners_spared_until else ()
        if not (names := sorted(set(present).intersection(self._victims or present).difference(spared))):
            return None
        weights = [_WEIGHTS.get(name, 1) * (3 if name in _MOST_EXPOSED.get(moment, ()) else 1) for name in names]
        (victim,), (kind,) = rng.choices(names, weights), rng.choices(list(self._kinds), list(self._kinds.values()))
        if victim in RUNNERS and kind != "freeze":
            self._runners_spared_until = step + 2 * (LAG + 1)
        return victim, kind
