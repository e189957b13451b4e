"""Ray's results as futures. Unlike `ray.get`, waiting for one lets signals through."""

from concurrent.futures import Future
from typing import Any


def as_future(reference: Any) -> Future[Any]:
    """Once done, it no longer holds the reference.

    Tracebacks keep futures alive, and other threads let go of those at any time. Ray ends the whole process if a
    reference is released while it shuts down.
    """
    call: Future[Any] = reference.future()
    call.add_done_callback(lambda done: delattr(done, "object_ref"))
    return call
