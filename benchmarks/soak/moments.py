"""Tells what a run is doing, from its folder and from what the command prints."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from stepwell.records.files import PARTIAL
from stepwell.records.journal import Journal

FIRST_GUESS_S = {
    "start-up": 10,
    "step": 0.1,
    "checkpoint": 0.01,
    "replacement": 0.5,
    "replay": 0.1,
    "export": 0.02,
    "shutdown": 2,
}
"""The moments of a run, and how long each is taken to last until it has been seen."""


class _Write:
    """A folder that is written in `parent`: from the line that announces it, while its unfinished copy is there."""

    def __init__(self, parent: Path) -> None:
        self._parent, self._seen = parent, set[str]()
        self.is_announced = False
        self.partial: Path | None = None

    def has_begun(self) -> bool:
        if self.is_announced:
            with suppress(FileNotFoundError), os.scandir(self._parent) as entries:
                new = {each.name for each in entries if each.name.startswith(PARTIAL) and each.is_dir()} - self._seen
                if new:
                    self._seen |= new
                    self.is_announced, self.partial = False, self._parent / min(new)
                    return True
        return False

    def has_ended(self) -> bool:
        if has_ended := bool(self.partial and not self.partial.exists()):
            self.partial = None
        return has_ended


class Watcher:
    def __init__(self, journal: Journal, output: Path) -> None:
        self._journal, self._output, self._read = journal, output, 0
        self._writes = {"export": _Write(journal.folder), "checkpoint": _Write(journal.folder / "checkpoints")}
        self._phase, self._roster = "start-up", 0
        self._began: dict[str, float] = {}
        self._lengths = defaultdict(list)
        self._new: list[str] = []
        self.step = 0
        """The last committed step."""
        self.first_seen: dict[Path, bytes] = {}
        """Each commit and each seal, as it was when its step was committed."""

    @property
    def moment(self) -> str:
        return next((name for name, write in self._writes.items() if write.partial), self._phase)

    @property
    def expects_write(self) -> bool:
        return any(write.is_announced for write in self._writes.values())

    def usual_s(self, moment: str) -> float:
        """Below the median, since faults stretch many."""
        lengths = sorted(self._lengths[moment])
        return lengths[len(lengths) // 3] if lengths else FIRST_GUESS_S[moment]

    def take_begun(self) -> list[str]:
        new, self._new = self._new, []
        return new

    def note_launch(self) -> None:
        self.look()
        self._began.clear()
        self._new.clear()
        for write in self._writes.values():
            write.is_announced, write.partial = False, None
        self._phase = ""
        self._enter("start-up")

    def note_loss(self) -> None:
        if self._phase not in ("start-up", "shutdown"):
            self._enter("replacement")

    def look(self) -> None:
        # The list of workers is written once they have all started, and again after a replay.
        with suppress(FileNotFoundError):
            if (roster := (file := self._journal.folder / "workers.json").stat().st_mtime_ns) != self._roster:
                self._roster = roster
                if b'"pid"' in file.read_bytes() and self._phase != "shutdown":
                    self._enter("step", is_aimed_at=False)
        for line in self._new_lines():
            if "Trying again" in line:
                self._enter("replacement")
            elif line.startswith(("Replaying step", "Loading the checkpoint")):
                self._enter("replay")
            elif line.startswith(("Saving the checkpoint", "Writing the model")):
                self._writes["checkpoint" if "checkpoint" in line else "export"].is_announced = True
        while self.step + 1 in self._journal.commits:
            self.step += 1
            for series in (self._journal.commits, self._journal.seals):
                self.first_seen[series.file(self.step)] = series.file(self.step).read_bytes()
            self._end(self._phase)
            self._phase = "step"
            self._begin("step")
        for name, write in self._writes.items():
            if write.has_begun():
                self._begin(name)
            elif write.has_ended():
                self._end(name)
        if self.moment == "step" and self._journal.model.is_dir():
            self._enter("shutdown")

    def _new_lines(self) -> list[str]:
        if self._output.stat().st_size == self._read:
            return []
        with self._output.open("rb") as file:
            file.seek(self._read)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._read += len(whole + newline)
        return whole.decode(errors="replace").splitlines()

    def _enter(self, phase: str, *, is_aimed_at: bool = True) -> None:
        if phase == "replacement":  # a write that goes on has no priority, and that of a lost trainer never ends
            for write in self._writes.values():
                write.partial = None
        if phase != self._phase:
            self._end(self._phase)
            self._phase = phase
            if is_aimed_at:
                self._begin(phase)

    def _begin(self, moment: str) -> None:
        self._began[moment] = time.monotonic()
        self._new.append(moment)

    def _end(self, moment: str) -> None:
        if began := self._began.pop(moment, None):
            self._lengths[moment].append(time.monotonic() - began)
