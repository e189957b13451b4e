"""Typed handles on a role's workers.

A handle stands in for the worker's class, so mypy checks each call against the worker's own method. At run time it
only notes the method's name and arguments, and so the driver never imports that class, or torch with it.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar, cast

W = TypeVar("W")
S = TypeVar("S")
T = TypeVar("T")


class Call(NamedTuple):
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Pending(Generic[T]):
    """Calls that are under way."""

    futures: Mapping[Any, Future[Any]]
    results: Callable[[], list[T]]
    """Waits, and returns them by rank. Raises a worker's own error, or `WorkerLost`."""

    def is_done(self) -> bool:
        return all(future.done() for future in self.futures.values())


class WorkerGroup(Generic[W]):
    """The workers of one role. A function that is passed in must make one call on its worker, and return the result."""

    def __init__(self, size: int, submit: Callable[[Sequence[Call]], Pending[Any]]) -> None:
        """`submit` starts one call on each of the first ranks."""
        self.size, self._submit = size, submit
        self.as_one = cast(W, _Stub(lambda call: submit([call] * size).results()[0]))
        """Makes each call on all ranks, and returns rank 0's result."""
        self.first = cast(W, _Stub(lambda call: submit([call]).results()[0]))
        """Makes each call on rank 0 alone."""

    def each(self, call: Callable[[W], T]) -> list[T]:
        """The same call on all ranks. Returns every result."""
        return self.submit(lambda worker, _: call(worker)).results()

    def map(self, call: Callable[[W, S], T], shards: Sequence[S]) -> list[T]:
        """A call for each shard, on as many ranks."""
        return self._start(call, shards).results()

    def submit(self, call: Callable[[W, int], T]) -> Pending[T]:
        """Starts a call on all ranks, and does not wait. `call` is also given the rank."""
        return self._start(call, range(self.size))

    def _start(self, call: Callable[[W, S], T], shards: Sequence[S]) -> Pending[T]:
        recorder = cast(W, _Stub(lambda noted: noted))
        return self._submit([cast(Call, call(recorder, shard)) for shard in shards])


class _Stub:
    def __init__(self, send: Callable[[Call], Any]) -> None:
        self._send = send

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):  # pickle, copy and debuggers look for such names
            raise AttributeError(method)
        return lambda *args, **kwargs: self._send(Call(method, args, kwargs))
