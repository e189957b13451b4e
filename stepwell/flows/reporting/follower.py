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
        on_outage: Callable[[str], None] = lambda cause: None,
        every_s: float | None = None,
    ) -> None:
        """`catch_up` does whatever is still to do, and may raise. It runs when poked, and `every_s` seconds."""
        self._catch_up, self._on_outage, self._every_s = catch_up, on_outage, every_s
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
        is_last = False
        while not is_last:
            self._wanted.wait(self._every_s)
            self._wanted.clear()
            is_last = self._closing.is_set()
            try:
                self._catch_up()
                self._is_failing = False
            except Exception as error:
                cause = redact(f"{type(error).__name__}: {error}".partition("\n")[0])
                if not self._is_failing:
                    logging.getLogger("stepwell").warning("A view fell behind: %s", cause)
                    self._on_outage(cause[:200])
                self._is_failing = True
                self._wanted.set()
            self._closing.wait(_PAUSE_AFTER_FAILURE_S if self._is_failing else _PAUSE_S)
