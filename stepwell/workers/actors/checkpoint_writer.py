"""Writes a trainer rank's checkpoints in the background, one at a time."""

import threading
from collections.abc import Callable
from pathlib import Path

from stepwell.dataplane.weights import Version
from stepwell.records.checkpoints import Checkpoints
from stepwell.workers.training.process_group import BackgroundRanks
from stepwell.workers.training.snapshot import Destination, Snapshot, Staging
from stepwell.workers.transfer.shards import Shards


class CheckpointWriter:
    """All ranks build theirs together, and `start` together. The checkpoint appears without any further call."""

    def __init__(self, run_folder: Path) -> None:
        self._ranks = BackgroundRanks()
        self._checkpoints, self._staging = Checkpoints(run_folder, self._ranks), Staging()
        self._thread: threading.Thread | None = None
        self._step: int | None = None
        self._error: BaseException | None = None

    def prepare(self, shards: Shards) -> None:
        """Pins the host buffer in the background, so that the first checkpoint is as quick as the others."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._staging.reserve, args=(shards,), daemon=True)
            self._thread.start()

    def start(self, version: Version, take_snapshot: Callable[[Staging], Snapshot]) -> None:
        """Returns once training may go on."""
        self.poll(wait=True)  # there is one buffer
        snapshot = take_snapshot(self._staging)
        # A daemon, so that a write keeps no process from ending. The journal covers for a checkpoint that is lost.
        self._thread = threading.Thread(target=self._write, args=(version, snapshot), name="checkpoint", daemon=True)
        self._step = version.number
        self._thread.start()

    def poll(self, *, wait: bool) -> int | None:
        """The step whose checkpoint is still being written, if any. Raises what made a write fail."""
        if self._thread:
            self._thread.join(None if wait else 0)
            if self._thread.is_alive():
                return self._step
        if self._error:
            raise self._error
        return None

    def _write(self, version: Version, snapshot: Snapshot) -> None:
        group = self._ranks.group
        try:
            self._checkpoints.write(version, lambda folder, create: snapshot(Destination(folder, create, group)))
        except BaseException as error:
            self._error = error
