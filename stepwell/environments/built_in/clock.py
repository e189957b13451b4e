"""The time limit of one coroutine of a reward function."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

TIMED_OUT = object()
_CLOCK: ContextVar[asyncio.Timeout | None] = ContextVar("clock", default=None)


async def within(seconds: float, call: Awaitable[Any]) -> Any:
    """The call's result, or `TIMED_OUT`. A TimeoutError of the call's own stays an error."""
    try:
        async with asyncio.timeout(seconds) as clock:
            _CLOCK.set(clock)
            result = await call
    except TimeoutError:
        if not clock.expired():
            raise
    return TIMED_OUT if clock.expired() else result


@contextmanager
def off_the_clock() -> Iterator[None]:
    """For waiting behind other calls, so that the end of a long queue doesn't time out."""
    clock, now = _CLOCK.get(), asyncio.get_running_loop().time
    if clock is None or (deadline := clock.when()) is None:
        yield
        return
    left = deadline - now()
    clock.reschedule(None)
    yield
    clock.reschedule(now() + left)
