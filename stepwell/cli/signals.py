"""Ctrl-C, SIGTERM and a closed terminal all stop a command in the same way, within 30 seconds."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_GRACE_PERIOD_S = 25


@dataclass
class StopRequest:
    number: int = signal.SIGTERM
    is_made: bool = False

    @property
    def exit_status(self) -> int:
        return 128 + self.number


@contextmanager
def graceful_shutdown(on_timeout: Callable[[], None]) -> Iterator[StopRequest]:
    """The first signal raises `KeyboardInterrupt`. If shutdown hangs, the process calls `on_timeout` and exits.

    That is safe: the journal survives a crash at any point, and services end with their owner.
    """
    request = StopRequest()

    def force_exit() -> None:
        on_timeout()
        os._exit(request.exit_status)

    watchdog = threading.Timer(_GRACE_PERIOD_S, force_exit)
    watchdog.daemon = True

    def on_signal(number: int, _: object) -> None:
        if not request.is_made:
            request.number, request.is_made = number, True
            watchdog.start()
            raise KeyboardInterrupt

    numbers = [signal.SIGINT, signal.SIGTERM]
    numbers += [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]  # nohup
    before = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        yield request
    finally:
        watchdog.cancel()
        for number, handler in before.items():
            signal.signal(number, handler)
