"""Keeps what libraries print, from C code too, off the terminal and in the run's log."""

import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TextIO

from stepwell.errors import LAST_WORDS


@dataclass(frozen=True)
class Capture:
    terminal: TextIO
    """The real standard output."""
    errors: TextIO
    """The real standard error."""
    _early: IO[bytes]

    def send_to(self, log: Path) -> None:
        """Appends the output captured so far to `log`, and sends all later output there."""
        with suppress(OSError), log.open("ab") as file:
            self._early.seek(0)
            shutil.copyfileobj(self._early, file)
            self._early.truncate(0)
            _redirect_output(file.fileno(), file.fileno())


@contextmanager
def capture_output() -> Iterator[Capture]:
    logging.raiseExceptions = False  # a full disk is reported once, by the journal
    with (
        os.fdopen(os.dup(1), "w", buffering=1, errors="backslashreplace") as terminal,
        os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace") as errors,
        tempfile.TemporaryFile("a+b") as early,
    ):
        _redirect_output(early.fileno(), early.fileno())
        LAST_WORDS.addHandler(handler := logging.StreamHandler(errors))
        try:
            yield Capture(terminal, errors, early)
        finally:
            LAST_WORDS.removeHandler(handler)
            _redirect_output(terminal.fileno(), errors.fileno())


def _redirect_output(out: int, err: int) -> None:
    for stream, target, descriptor in ((sys.stdout, out, 1), (sys.stderr, err, 2)):
        try:
            stream.flush()
        except OSError:  # the log's disk is full, and what is left must not come out somewhere else
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)
            stream.flush()
        os.dup2(target, descriptor)
