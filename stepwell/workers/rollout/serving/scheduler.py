"""Decodes episodes' requests in a thread of its own, for one version at a time."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from stepwell.dataplane.weights import Version
from stepwell.workers.rollout.protocol import GeneratorBackend, Reply, TurnRequest
from stepwell.workers.rollout.serving.versions import HeldVersions

Deliver = Callable[[Reply], object]


class Scheduler:
    """The oldest version goes first, since the trainer waits for its batch. A request waits until its version is here.

    Other threads may use the backend, or load a version, only inside `paused`.
    """

    def __init__(self, backend: GeneratorBackend, versions: HeldVersions) -> None:
        self._backend, self._versions, self._names = backend, versions, count()
        self._changed = threading.Condition()
        self._waiting: defaultdict[Version, dict[int, tuple[TurnRequest, Deliver]]] = defaultdict(dict)
        self._running: dict[int, Deliver] = {}
        self._aborted: set[int] = set()
        self._is_paused = self._is_working = False
        self._last_progress = time.monotonic()
        self.has_cache = True
        """False while a colocated generator has no room to decode."""
        self.error: Exception | None = None
        """What ended the thread."""

    def start(self) -> None:
        threading.Thread(target=self._serve, name="decode", daemon=True).start()

    def submit(self, version: Version, request: TurnRequest, deliver: Deliver) -> int:
        with self._changed:
            self._waiting[version][name := next(self._names)] = request, deliver
            self._changed.notify_all()
        return name

    def abort(self, name: int) -> None:
        with self._changed:
            for requests in self._waiting.values():
                requests.pop(name, None)
            self._aborted |= {name} & self._running.keys()

    def adopt(self, version: Version, keep_from: int | None) -> bool:
        """`HeldVersions.adopt`, for which decoding need not pause."""
        with self._changed:
            self._changed.notify_all()
            return self._versions.adopt(version, keep_from)

    def stalled_s(self) -> float:
        """How long the backend has been in its current step."""
        return time.monotonic() - self._last_progress if self._is_working else 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Lets the replies under way end, and starts no others meanwhile."""
        with self._changed:
            self._is_paused = True
            self._changed.wait_for(lambda: self.error or not (self._running or self._is_working))
        try:
            if self.error:
                raise self.error
            yield
        finally:
            with self._changed:
                self._is_paused = False
                self._changed.notify_all()

    def _serve(self) -> None:
        try:
            while True:
                self._step()
        except Exception as error:
            with self._changed:
                self.error = error
                self._changed.notify_all()

    def _step(self) -> None:
        with self._changed:
            self._is_working = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._running or self._next_version())
            self._is_working, self._last_progress = True, time.monotonic()
            aborted = [name for name in self._aborted if self._running.pop(name, None)]
            self._aborted.clear()
            version = self._next_version()
            may_start = version and (not self._running or self._versions.is_in_use(version))
            admitted = self._waiting.pop(version) if version and may_start else {}
            self._running |= {name: deliver for name, (_, deliver) in admitted.items()}
            for name in aborted:
                self._backend.abort_request(name)
            if version and admitted:
                self._versions.use(version)
        for name, (request, _) in admitted.items():
            self._backend.add_request(name, request)
        replies = self._backend.step() if self._running else {}
        with self._changed:
            for name, reply in replies.items():
                self._running.pop(name)(reply)

    def _next_version(self) -> Version | None:
        if self._is_paused or not self.has_cache:
            return None
        held = self._versions.all()
        asked = (version for version, requests in self._waiting.items() if requests and version in held)
        return min(asked, key=lambda version: version.number, default=None)
