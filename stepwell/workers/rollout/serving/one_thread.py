"""Keeps all of a backend's work on one thread.

GNU OpenMP gives each calling thread a team of its own. Once there are more threads in all than cores, they sleep
between parallel regions instead of spinning, which doubles the time of a small decoding step.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

T = TypeVar("T")


def on_one_thread(build: Callable[[], T]) -> T:
    """What `build` makes, with the building and every call of a method done on the same thread."""
    thread = ThreadPoolExecutor(1, "backend")
    return cast(T, _Proxy(thread.submit(build).result(), thread))


class _Proxy:
    def __init__(self, target: object, thread: ThreadPoolExecutor) -> None:
        self._target, self._thread = target, thread

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._target, name)
        return lambda *args, **kwargs: self._thread.submit(method, *args, **kwargs).result()
