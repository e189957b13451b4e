"""Times a step and its phases."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class StepTimer:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._started = time.monotonic()
        self._phases: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Leaves out the time of the phases inside it, so that all of them add up to the step's."""
        before = self._untimed()
        try:
            yield
        finally:
            self._phases[name] += self._untimed() - before

    def lap(self) -> dict[str, float]:
        """The seconds of each phase, and `total_step_time`, since the last lap."""
        seconds = self._phases | {"total_step_time": time.monotonic() - self._started}
        self.restart()
        return seconds

    def _untimed(self) -> float:
        return time.monotonic() - sum(self._phases.values())
