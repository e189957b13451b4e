"""The `stepwell` entry point. No crash in a library's teardown can change the command's exit status."""

import atexit
import os
import sys
from contextlib import suppress

from stepwell.cli.main import main
from stepwell.imports import declare_no_users_code


def run() -> None:
    status: object = None
    atexit.register(lambda: _exit_without_teardown(status))  # first, so that it runs after the libraries' own handlers
    if sys.argv[1:2] in (["train"], ["resume"], ["fork"]):  # rewards and tools run in other processes
        declare_no_users_code()
    try:
        sys.exit(main())
    except SystemExit as end:
        status = end.code
        raise


def _exit_without_teardown(status: object) -> None:
    """The interpreter's teardown is slow, and can crash under native threads that are still running."""
    if isinstance(status, int):
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)
