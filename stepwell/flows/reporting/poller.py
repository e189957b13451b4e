"""Polls from a background thread, with backoff, so that a slow or dead server never stalls training."""

import contextvars
import logging
import threading
from collections.abc import Callable

from stepwell.configs.secrets import redact

_BACKOFF_S = 5.0


class BackgroundPoller:
    def __init__(
        self,
        poll: Callable[[], None],
        every_s: float | None = None,
        max_backoff_s: float = _BACKOFF_S,
        min_interval_s: float = 1.0,
    ) -> None:
        """`poll` does whatever is still to do, and may raise. It runs after `notify`, and every `every_s` seconds.

        It pauses for `min_interval_s` in between. After each failure in a row the pause doubles, up to `max_backoff_s`.
        """
        self._poll, self._every_s, self._max_backoff_s = poll, every_s, max_backoff_s
        self._min_interval_s = min_interval_s
        self._wanted, self._closing = threading.Event(), threading.Event()
        self._is_failing = False
        self._wanted.set()
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=(self._run,), daemon=True)
        self._thread.start()

    def notify(self) -> None:
        self._wanted.set()

    def close(self, timeout_s: float | None) -> bool:
        """Polls once more, and returns whether that worked within the timeout."""
        self._closing.set()
        self._wanted.set()
        self._thread.join(timeout_s)
        return not self._thread.is_alive() and not self._is_failing

    def _run(self) -> None:
        is_last, pause_s = False, self._min_interval_s
        while not is_last:
            self._wanted.wait(self._every_s)
            self._wanted.clear()
            is_last = self._closing.is_set()
            try:
                self._poll()
                self._is_failing, pause_s = False, self._min_interval_s
            except Exception as error:
                if not self._is_failing:
                    cause = redact(f"{type(error).__name__}: {error}".partition("\n")[0])
                    logging.getLogger("stepwell").warning("A view fell behind: %s", cause)
                self._is_failing = True
                pause_s = min(max(2 * pause_s, _BACKOFF_S), self._max_backoff_s)
                self._wanted.set()
            self._closing.wait(pause_s)
