"""An episode's time limit."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager


class EpisodeClock:
    """It stands still while the episode waits for a generator, so load and recoveries can't time an episode out."""

    def __init__(self, limit_s: float) -> None:
        self._left_s, self._timeout = limit_s, asyncio.timeout(None)
        self._is_running = False
        self._waits = 0
        """The episode's requests that are open now."""

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Raises `TimeoutError` at the limit."""
        async with self._timeout:
            self._is_running = True
            self._go_on()
            try:
                yield
            finally:
                self._is_running = False

    @contextmanager
    def stopped(self) -> Iterator[None]:
        if self._can_change() and (deadline := self._timeout.when()) is not None:
            self._left_s = deadline - asyncio.get_running_loop().time()
            self._timeout.reschedule(None)
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            self._go_on()

    def _go_on(self) -> None:
        if self._can_change() and not self._waits:
            self._timeout.reschedule(asyncio.get_running_loop().time() + self._left_s)

    def _can_change(self) -> bool:
        return self._is_running and not self._timeout.expired()
