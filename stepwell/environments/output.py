"""Reads what a process that runs the user's code prints, in bounded memory, and notices a flood."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

_TAIL = 2000


class OutputLimit(NamedTuple):
    lines: int
    mebibytes: int

    def __str__(self) -> str:
        return f"{self.lines:,} lines or {self.mebibytes} MiB"


class Output:
    """A pipe, and a thread that drains it. Give `writer` to the process, and then call `start`."""

    def __init__(self, limit: OutputLimit, *, forwards: bool, flood: OutputLimit | None = None) -> None:
        """With `forwards`, what is within the limit goes on to our own standard output.

        Anything past that is a flood, unless `flood` is a higher limit.
        """
        self._limit, self._forwards, self._flood = limit, forwards, flood or limit
        self._reader, self.writer = os.pipe()
        self._tail = b""
        self.has_flooded = False
        self.reset()

    def start(self, on_flood: Callable[[], object] | None = None) -> None:
        os.close(self.writer)
        self._thread = threading.Thread(target=self._drain, args=(on_flood,), daemon=True)
        self._thread.start()

    def reset(self) -> None:
        """Starts counting towards the limit again."""
        self._lines = self._bytes = 0

    def _is_past(self, limit: OutputLimit) -> bool:
        return self._lines > limit.lines or self._bytes > limit.mebibytes * 2**20

    def finish(self) -> None:
        """Call this once the process has ended. A child of it may still hold the pipe, so the wait is short."""
        self._thread.join(1)

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace")

    @property
    def last_line(self) -> str:
        return self.tail.rstrip().rpartition("\n")[2][-100:]

    def _drain(self, on_flood: Callable[[], object] | None) -> None:
        while chunk := os.read(self._reader, 2**16):
            was_past_limit, was_flood = self._is_past(self._limit), self._is_past(self._flood)
            self._lines += chunk.count(b"\n")
            self._bytes += len(chunk)
            self._tail = (self._tail + chunk)[-_TAIL:]
            if self._is_past(self._flood) and not was_flood:
                self.has_flooded = True
                if on_flood:
                    on_flood()
            if was_past_limit:
                continue
            if self._is_past(self._limit):
                chunk += f"\n[Past {self._limit}: the rest of this call's output is left out.]\n".encode()
            with suppress(OSError):  # a full disk must not block the process
                while self._forwards and chunk:
                    chunk = chunk[os.write(1, chunk) :]
        os.close(self._reader)
