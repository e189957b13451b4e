"""Keeps a view in step with the journal, from a thread, so that a slow or dead view never stalls training."""

import contextvars
import logging
import threading
from collections.abc import Callable

from stepwell.configs.secrets import redact

_PAUSE_S = 1.0
_PAUSE_AFTER_FAILURE_S = 5.0


class Follower:
    def __init__(
        self,
        catch_up: Callable[[], None],
        every_s: float | None = None,
        longest_pause_s: float = _PAUSE_AFTER_FAILURE_S,
    ) -> None:
        """`catch_up` does whatever is still to do, and may raise. It runs when poked, and `every_s` seconds.

        After each failure in a row the pause doubles, up to `longest_pause_s`.
        """
        self._catch_up, self._every_s, self._longest_pause_s = catch_up, every_s, longest_pause_s
        self._wanted, self._closing = threading.Event(), threading.Event()
        self._is_failing = False
        self._wanted.set()
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=(self._follow,), daemon=True)
        self._thread.start()

    def poke(self) -> None:
        self._wanted.set()

    def close(self, patience_s: float | None) -> bool:
        """Catches up once more, and says whether that worked."""
        self._closing.set()
        self._wanted.set()
        self._thread.join(patience_s)
        return not self._thread.is_alive() and not self._is_failing

    def _follow(self) -> None:
        is_last, pause_s = False, _PAUSE_S
        while not is_last:
            self._wanted.wait(self._every_s)
            self._wanted.clear()
            is_last = self._closing.is_set()
            try:
                self._catch_up()
                self._is_failing, pause_s = False, _PAUSE_S
            except Exception as error:
                if not self._is_failing:
                    cause = redact(f"{type(error).__name__}: {error}".partition("\n")[0])
                    logging.getLogger("stepwell").warning("A view fell behind: %s", cause)
                self._is_failing = True
                pause_s = min(max(2 * pause_s, _PAUSE_AFTER_FAILURE_S), self._longest_pause_s)
                self._wanted.set()
            self._closing.wait(pause_s)
