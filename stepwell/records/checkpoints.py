"""The checkpoint index. A checkpoint is a backend's files plus a manifest, and appears all at once."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from stepwell.configs.operations import CheckpointingConfig
from stepwell.dataplane.weights import Version
from stepwell.errors import RunFailed
from stepwell.records import files
from stepwell.records.batches import Batches
from stepwell.records.episode_traces import remove_episodes_through
from stepwell.records.journal import Journal, encode_record, read_record
from stepwell.records.ranks import Ranks
from stepwell.records.schema import Record

MANIFEST = "manifest.json"
_PIECE_BYTES = 2**22

CreateFile = Callable[[Path], AbstractContextManager[BinaryIO]]


class Manifest(Record, frozen=True):
    step: int
    fingerprint: str
    files: dict[str, str]
    """Each file's digest."""


class DamagedCheckpoint(RunFailed):
    pass


class Checkpoints:
    def __init__(self, run_folder: Path, ranks: Ranks | None = None) -> None:
        self._root, self._ranks = run_folder / "checkpoints", ranks or Ranks()
        self._seen: set[int] = set()

    def folder(self, step: int) -> Path:
        return self._root / f"step-{step:06d}"

    def steps(self) -> list[int]:
        return steps_named(folder.name for folder in self._root.glob("step-*"))

    def take_new(self) -> list[int]:
        """The steps whose checkpoints have appeared since the last call. At first, that is all of them."""
        seen, self._seen = self._seen, set(self.steps())
        return sorted(self._seen - seen)

    def write(self, version: Version, save: Callable[[Path, CreateFile], None]) -> None:
        """Each rank's `save` writes its part to a folder, which appears once all parts are durable.

        Files that it opens with the function that it is given are hashed as they are written. Rank 0 may add small
        ones in other ways.
        """
        ranks, target, own = self._ranks, self.folder(version.number), dict[str, str]()

        @contextmanager
        def create(file: Path) -> Iterator[BinaryIO]:
            with files.hashed_file(file) as stream:
                yield stream
            own[file.name] = stream.hash.hexdigest()

        def save_own_part() -> None:
            with files.reporting_a_full_disk(target):
                save(folder, create)

        with ranks.new_folder(target) as folder:
            ranks.agree(save_own_part)
            digests = {name: digest for part in ranks.gather(own) for name, digest in part.items()}
            if ranks.rank == 0:
                digests |= {file.name: files.file_digest(file) for file in folder.iterdir() if file.name not in digests}
                digests = dict(sorted(digests.items()))
                manifest = Manifest(step=version.number, fingerprint=version.fingerprint, files=digests)
                (folder / MANIFEST).write_bytes(encode_record(manifest))

    def remove_partials(self) -> None:
        """Only while no checkpoint is being written."""
        files.remove_partials(self._root)

    def manifest(self, step: int) -> Manifest:
        """Of a checkpoint that was verified."""
        return read_record(self.folder(step) / MANIFEST, Manifest)

    def verify(self, step: int, known: Mapping[str, str] | None = None) -> Manifest:
        """Checks every file against the manifest. The ranks share the reading, but for files with a `known` digest."""
        return self._ranks.agree(lambda: self._verify_own_share(step, known or {}))

    def _verify_own_share(self, step: int, known: Mapping[str, str]) -> Manifest:
        folder = self.folder(step)
        try:
            manifest = self.manifest(step)
            share = list(manifest.files.items())[self._ranks.rank :: self._ranks.size]
            changed = [
                name for name, digest in share if (known.get(name) or files.file_digest(folder / name)) != digest
            ]
        except OSError as error:
            raise DamagedCheckpoint(f"{error.filename}: {error.strerror}") from None
        except RunFailed:
            raise DamagedCheckpoint(f"{folder / MANIFEST} is damaged") from None
        if changed or manifest.step != step:
            raise DamagedCheckpoint(f"{folder / (changed or [MANIFEST])[0]} is damaged")
        return manifest

    def set_aside(self, step: int) -> None:
        """Takes a damaged checkpoint out of the index. Its files stay for the user to rescue or delete."""
        aside = self._root / f"damaged-{self.folder(step).name}"
        files.remove(aside)
        self.folder(step).rename(aside)
        self._seen.discard(step)


class Verification:
    """Of one checkpoint, as it is loaded. Files that the loader reads to their end through `open` are read once."""

    def __init__(self, checkpoints: Checkpoints, step: int) -> None:
        self._checkpoints, self._step, self._known = checkpoints, step, dict[str, str]()

    @contextmanager
    def open(self, file: Path) -> Iterator[BinaryIO]:
        with _HashingReader(file) as stream:
            yield stream
            if not stream.peek():
                self._known[file.name] = stream.hash.hexdigest()

    def verify(self) -> None:
        self._checkpoints.verify(self._step, self._known)


class _HashingReader(io.BufferedReader):
    """Hashes what `read` and `readinto` give, while that is in the CPU's cache."""

    def __init__(self, file: Path) -> None:
        super().__init__(io.FileIO(file))
        self.hash = xxhash.xxh3_128()

    def read(self, size: int | None = -1, /) -> bytes:
        self.hash.update(data := super().read(size))
        return data

    def readinto(self, buffer: Any, /) -> int:
        view, total = memoryview(buffer).cast("B"), 0
        while count := super().readinto(view[total : total + _PIECE_BYTES]):
            self.hash.update(view[total : total + count])
            total += count
            if hasattr(os, "posix_fadvise"):  # the kernel then reuses a few pages of its cache, and finds no new ones
                os.posix_fadvise(self.fileno(), 0, self.tell(), os.POSIX_FADV_DONTNEED)
        return total


def steps_named(names: Iterable[str]) -> list[int]:
    """The steps, in order, of those `names` that are a checkpoint's."""
    return sorted(int(name[5:]) for name in names if name.startswith("step-") and name[5:].isdecimal())


def steps_to_keep(steps: list[int], journal: Journal, settings: CheckpointingConfig) -> set[int]:
    """The best and the two newest of the checkpoints at `steps`, which must be sorted."""
    sign = 1 if settings.higher_is_better else -1

    def rank(step: int) -> tuple[bool, float, int]:
        value = journal.metrics_of(step).get(settings.metric_name)
        return value is not None, sign * (value or 0), step

    return {*sorted(steps, key=rank, reverse=True)[: settings.keep_top_k], *steps[-2:]}


def prune(journal: Journal, settings: CheckpointingConfig, lag: int = 0) -> None:
    """Keeps the best checkpoints, the two newest, and the batches that lead on from the older of those.

    The next batch is sampled from a version `lag` steps old, so the way to that version is kept too.
    """
    checkpoints, batches = Checkpoints(journal.folder), Batches(journal.folder)
    steps, committed = checkpoints.steps(), journal.commits.last_number()
    base = max((step for step in steps if step <= committed - lag), default=0)
    later = [step for step in steps if step > base]
    # The first of the later ones is the next base. A fork may have inherited others without their batches.
    needed = {base, *later[:1], *(s for s in later if not ((seal := journal.seals.intact(s)) and batches.has(seal)))}
    for step in set(steps) - steps_to_keep(steps, journal, settings) - needed:
        files.remove(checkpoints.folder(step))
    if settings.keep_last_batches is not None and len(steps) >= 2:
        unwanted = min(committed - settings.keep_last_batches, steps[-2], base)
        batches.remove_through(unwanted)
        remove_episodes_through(journal.folder, unwanted)
