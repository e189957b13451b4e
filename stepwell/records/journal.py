"""The journal: the only authority on a run. Its records are write-once, atomic and checksummed."""

import json
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Generic, TypeVar

import xxhash

from stepwell.configs.paths import user_path
from stepwell.errors import BadInput, RunFailed
from stepwell.records import files
from stepwell.records.schema import (
    FORMAT,
    Commit,
    Conditions,
    End,
    Header,
    Link,
    Record,
    Recovery,
    Seal,
    Start,
    Validation,
)

R = TypeVar("R", bound=Record)


def encode_record(record: Record) -> bytes:
    body = record.model_dump_json().encode()
    return b'{"format":%d,"checksum":"%s","record":%s}\n' % (FORMAT, _checksum(body).encode(), body)


def read_record(file: Path, kind: type[R]) -> R:
    raw = file.read_bytes()
    try:
        envelope = json.loads(raw)
        if envelope["format"] > FORMAT:
            raise BadInput(f"{file} has format {envelope['format']}, from a newer stepwell. Upgrade to open it.")
        body = raw.rstrip().partition(b'"record":')[2][:-1]
        if _checksum(body) != envelope["checksum"]:
            raise ValueError("checksum")
        return kind.model_validate_json(body)
    except (ValueError, KeyError, TypeError):
        raise RunFailed(f"the record {file} is damaged. Restore it from a backup.") from None


def _checksum(body: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(body)


class Series(Generic[R]):
    """Numbered records of one kind, a file each."""

    def __init__(self, folder: Path, kind: type[R]) -> None:
        self._folder, self._kind = folder, kind

    def file(self, number: int) -> Path:
        return self._folder / f"{number:06d}.json"

    def numbers(self) -> list[int]:
        names = os.listdir(self._folder) if self._folder.is_dir() else []  # noqa: PTH208 - paths are slow
        return sorted(int(name[:-5]) for name in names if name.endswith(".json") and name[:-5].isdecimal())

    def __contains__(self, number: int) -> bool:
        return self.file(number).exists()

    def __getitem__(self, number: int) -> R:
        try:
            return read_record(self.file(number), self._kind)
        except FileNotFoundError:
            raise RunFailed(f"the record {self.file(number)} is missing. Restore it from a backup.") from None

    def __iter__(self) -> Iterator[R]:
        return (self[number] for number in self.numbers())

    def get(self, number: int) -> R | None:
        return self[number] if self.file(number).exists() else None

    def last_number(self) -> int:
        return max(self.numbers(), default=0)

    def last(self) -> R | None:
        return self.get(self.last_number())

    def write(self, number: int, record: R) -> None:
        files.write_once(self.file(number), encode_record(record))

    def append(self, record: R) -> int:
        number = self.last_number() + 1
        self.write(number, record)
        return number


class Journal:
    """A run folder's records. Anyone may read them at any time; only the lock's holder writes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.header_file = folder / "run.json"
        self.data = folder / "data"
        self.model = folder / "model"
        self.adapter = folder / "adapter"
        self.logs = folder / "logs"
        root = folder / "journal"
        self.starts = Series(root / "starts", Start)
        self.ends = Series(root / "ends", End)
        self.seals = Series(root / "seals", Seal)
        self.commits = Series(root / "commits", Commit)
        self.validations = Series(root / "validations", Validation)
        self.recoveries = Series(root / "recoveries", Recovery)
        self.conditions = Series(root / "conditions", Conditions)
        self.mlflow_links = Series(root / "mlflow", Link)
        self.prefect_links = Series(root / "prefect", Link)

    @classmethod
    def existing(cls, folder: str | Path) -> "Journal":
        journal = cls(user_path(folder).resolve())
        if not journal.header_file.is_file():
            raise BadInput(f"{folder} is not a run folder. Name the one that `stepwell train` printed.")
        journal.header()
        return journal

    @property
    def quoted(self) -> str:
        """The folder, for a command that the user can paste."""
        return shlex.quote(str(self.folder))

    def header(self) -> Header:
        return read_record(self.header_file, Header)

    def cursor_after(self, step: int) -> int:
        """How many prompts the first `step` batches used."""
        parent = self.header().parent
        if parent and parent.step == step:
            return parent.cursor
        return self.seals[step].cursor if step else 0

    def metrics_of(self, step: int) -> dict[str, float]:
        records = (self.commits.get(step), self.validations.get(step))
        return {name: value for record in records if record for name, value in record.metrics.items()}

    def before_and_after(self) -> tuple[Validation, Validation] | None:
        """The validations of step 0 and of the last step, if both were measured in the same way."""
        before, after = self.validations.get(0), self.validations.get(self.commits.last_number())
        return (before, after) if before and after and before.method == after.method else None

    def inexact(self) -> str | None:
        """Why the weights may differ from an unbroken run's, if they may."""
        return next((record.inexact for record in self.conditions if record.inexact), None)

    def ending(self) -> End | None:
        """How the newest driver ended."""
        end = self.ends.last()
        return end if end and end.start == self.starts.last_number() else None

    def remove_partials(self) -> None:
        """Clears what a crash left half-written."""
        for folder in (self.folder, *self.folder.glob("*/"), *self.folder.glob("journal/*/")):
            files.remove_partials(folder)
