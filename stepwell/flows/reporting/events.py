"""Has Prefect send the events of task runs in batches."""

import asyncio
import queue
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from prefect.events import Event
from prefect.events.worker import EventsWorker

_HOLD_S = 0.2
"""How long an event waits for others. A driver that is killed loses those that are waiting."""


@contextmanager
def events_in_batches() -> Iterator[None]:
    """Use it inside the flow run.

    A step makes about twenty events. For each, Prefect's worker wakes two threads that take the interpreter's lock
    from the driver, and then the server. It has no setting for batches, so this wraps its private `_handle`.
    """
    worker: Any = EventsWorker.instance()
    handle = worker._handle

    async def handle_all(first: Event) -> None:
        if not worker._stopped:
            await asyncio.sleep(_HOLD_S)
        await handle(first)
        with suppress(queue.Empty):
            while (event := worker._queue.get_nowait()) is not None:
                try:
                    await handle(event)
                finally:
                    worker._queue.task_done()
            worker._queue.task_done()
            worker._queue.put_nowait(None)  # which tells the worker to stop

    worker._handle = handle_all
    try:
        yield
    finally:
        worker._handle = handle
