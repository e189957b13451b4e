"""Lets the same `async def` serve plain and async user code, in a process with a running event loop or without one.

Plain code must find no loop running, or it could not call `asyncio.run`. Async code must always find the same loop,
or a client that it made earlier would fail.
"""

import asyncio
import inspect
from collections.abc import Coroutine
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


@cache
def process_loop() -> asyncio.AbstractEventLoop:
    """The one loop on which this process runs the user's coroutines."""
    return asyncio.new_event_loop()


async def settle(result: Any) -> Any:
    """The result of a plain or async call. Unless the process's loop is running, this never suspends."""
    if not inspect.isawaitable(result):
        return result
    if (loop := process_loop()).is_running():
        return await result
    task = asyncio.ensure_future(result, loop=loop)
    try:
        return loop.run_until_complete(task)
    finally:
        task.cancel()  # if a signal's handler raised


def run_inline(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that awaits nothing but `settle`, with no loop."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("the coroutine suspended")
