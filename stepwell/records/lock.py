"""File locks, which the kernel frees however their holder ends. One of them admits one driver per run folder."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

LOCK = "lock"
"""The name of a run folder's lock."""


class Taken(Exception):
    """Another process holds the lock."""


@contextmanager
def holding(file: Path, *, shared: bool = False) -> Iterator[None]:
    with file.open("a+b") as stream:
        for _ in range(10):  # `is_held` takes the lock for an instant
            if _try(stream, fcntl.LOCK_SH if shared else fcntl.LOCK_EX):
                break
            time.sleep(0.03)
        else:
            raise Taken
        yield


def is_held(file: Path, *, shared: bool = False) -> bool:
    """With `shared`, such holders count too, and so does another process that asks at the same instant."""
    try:
        with file.open("rb") as stream:
            return not _try(stream, fcntl.LOCK_EX if shared else fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try(stream: IO[bytes], mode: int) -> bool:
    try:
        fcntl.flock(stream, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
