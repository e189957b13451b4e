"""The command as a whole process, whose exit status says how the command went and nothing else."""

import atexit
import os
import sys
from contextlib import suppress

from stepwell.cli.main import main


def run() -> None:
    statuses: list[int] = []
    atexit.register(_leave, statuses)  # first, so that it runs after the libraries' own handlers
    try:
        sys.exit(main())
    except SystemExit as end:
        statuses += [end.code] if isinstance(end.code, int) else []
        raise


def _leave(statuses: list[int]) -> None:
    """Skips the interpreter's teardown, which is slow, and can crash under native threads that are still running."""
    for status in statuses:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)
