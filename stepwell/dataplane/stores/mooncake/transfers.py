"""Moves blocks to and from Mooncake in the background, while the caller encodes the next or decodes the last.

Only Mooncake's ranged calls are used. `batch_put_from` and `batch_get_into` spin until their transfer ends, which
takes a whole core from the caller and from Mooncake's own threads.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from stepwell.dataplane.codec import Bytes
from stepwell.dataplane.stores.mooncake.library import check
from stepwell.errors import DataLost

T = TypeVar("T")
Job = tuple[int, Callable[[], T]]
"""The number of bytes to move, and what moves them."""

_IN_FLIGHT = 2
"""With one, the connection would stand idle between transfers, while their thread waits for the master or a core."""
_SMALL_BYTES = 2**20
"""A transfer below this size is not worth handing to another thread."""


class TransferThreads:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_IN_FLIGHT, "mooncake")

    def run(self, jobs: Iterable[Job[T]]) -> Iterator[T]:
        """The results of the jobs, in order. A few run ahead of the caller. None is still running when this raises."""
        pending: deque[Future[T]] = deque()
        try:
            for size, job in jobs:
                if size < _SMALL_BYTES and not pending:
                    yield job()
                    continue
                pending.append(self._threads.submit(job))
                if len(pending) > _IN_FLIGHT:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except Exception:
            wait([future for future in pending if not future.cancel()])  # or a write could land after the next sweep
            raise

    def close(self) -> None:
        """Waits for the jobs of any iterator that was left unfinished, since they use the client."""
        self._threads.shutdown(cancel_futures=True)


def write(client: Any, config: Any, contents: dict[str, Bytes]) -> None:
    """Stores each of `contents`, which lie in registered memory, under its name."""
    names, sizes = list(contents), [len(content) for content in contents.values()]
    pointers = _singles(content.ctypes.data for content in contents.values())
    try:
        check(client.batch_put_session_start(names, sizes, config), "write")
        counts = client.batch_put_from_multi_buffer_ranges(names, pointers, _singles(sizes), [[0]] * len(names))
        _check_counts(counts, sizes, "write")
    except Exception:
        client.batch_put_session_revoke(names)  # or the room stays taken: an unfinished value can't be removed
        raise
    check(client.batch_put_session_end(names), "write")


def read(client: Any, block: Bytes, places: Sequence[int], ranges: Sequence[tuple[str, int, int]], what: str) -> None:
    """Reads each range, a name with a start and a size, to its place in `block`, which is registered."""
    names, starts, sizes = zip(*ranges, strict=True)
    numbers = ([_singles(each)] for each in (places, starts, sizes))
    (answers,) = client.get_into_ranges([block.ctypes.data], [list(names)], *numbers)
    _check_counts([count for answer in answers for count in answer], list(sizes), f"read {what}")


def _singles(numbers: Iterable[int]) -> list[list[int]]:
    return [[number] for number in numbers]


def _check_counts(counts: list[int], sizes: list[int], action: str) -> None:
    check(counts, action)
    if counts != sizes:
        raise DataLost(f"Mooncake could not {action}: it moved {sum(counts)} bytes of {sum(sizes)}")
