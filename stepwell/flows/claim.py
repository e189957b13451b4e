"""Takes a run folder for this driver: a new one, or one that holds the same run. Others are refused."""

import importlib.metadata
import itertools
import platform
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from stepwell.configs.paths import user_path
from stepwell.configs.recipe import Recipe
from stepwell.errors import BadInput, StepwellError
from stepwell.flows.home import runs_folder
from stepwell.flows.inputs import Staged, stage_inputs
from stepwell.records import files, lock
from stepwell.records.fork import ForkPoint
from stepwell.records.identity import differences, recipe_of
from stepwell.records.journal import Journal, encode_record
from stepwell.records.plan import last_step
from stepwell.records.schema import Header, Start
from stepwell.tasks.observer import Observer

_LIBRARIES = ("stepwell", "torch", "transformers", "ray", "prefect", "mlflow")


@dataclass(frozen=True)
class Claim:
    """The folder is locked, and untouched until `begin`."""

    staged: Staged
    journal: Journal
    fork: ForkPoint | None

    @property
    def num_steps(self) -> int:
        return last_step(self.staged.recipe, self.staged.inputs, self.journal, self.journal.commits.last_number())

    def is_complete(self) -> bool:
        """Whether this very recipe has already run to its end here."""
        start, end = self.journal.starts.last(), self.journal.ending()
        is_same = start is not None and recipe_of(start).public() == self.staged.recipe.public()
        return is_same and end is not None and end.state == "completed" and self.journal.model.is_dir()

    def begin(self, observer: Observer) -> None:
        journal, recipe, inputs = self.journal, self.staged.recipe, self.staged.inputs
        journal.remove_partials()
        if before := journal.starts.last():
            for name, digest in inputs.reward_code.items():
                if before.inputs.reward_code.get(name) != digest:
                    observer.warn(f"{name} has changed. Batches that are already sealed keep their rewards.")
        else:
            self._create()
        for file in self.staged.data.iterdir():
            copy = journal.data / file.name
            if not copy.exists() or files.file_digest(copy) != files.file_digest(file):
                files.copy_file(file, copy)
            file.unlink()
        journal.logs.mkdir(exist_ok=True)
        settings = recipe.public()
        files.replace(journal.folder / "recipe.yaml", yaml.safe_dump(settings, sort_keys=False).encode())
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        versions["python"] = platform.python_version()
        journal.starts.append(Start(recipe=settings, inputs=inputs, versions=versions))

    def _create(self) -> None:
        journal, inputs = self.journal, self.staged.inputs
        for name in ("journal", "batches", "checkpoints"):  # of a fork that was killed while it copied
            files.remove(journal.folder / name)
        header = Header(run_id=uuid.uuid4().hex, parent=self.fork.parent(inputs) if self.fork else None)
        files.replace(journal.header_file, encode_record(header))
        if self.fork:
            self.fork.copy_to(journal, inputs)


@contextmanager
def claim_folder(
    recipe: Recipe,
    run_dir: str | Path | None,
    observer: Observer,
    fork: ForkPoint | None = None,
    *,
    resuming: bool = False,
) -> Iterator[Claim]:
    """Without `run_dir`: an unfinished run of this recipe under ./runs, or else a new folder there."""
    with ExitStack() as stack:
        journal = stack.enter_context(_locked(Path(run_dir))) if run_dir else None
        earlier = (journal and journal.starts.last()) or (fork and fork.journal.starts.last())
        staged = stack.enter_context(stage_inputs(recipe, observer, earlier.inputs.model if earlier else None))
        if fork:
            fork.check_fits(recipe, staged.inputs)
        journal = journal or stack.enter_context(_locked(_default_folder(staged, fork)))
        if reason := _why_another_run(journal, staged, fork):
            raise BadInput(reason)
        yield Claim(staged, journal, fork)


def _why_another_run(journal: Journal, staged: Staged, fork: ForkPoint | None) -> str | None:
    if not (start := journal.starts.last()):
        return None
    parent = journal.header().parent
    if fork and (not parent or (parent.run_id, parent.step) != (fork.journal.header().run_id, fork.step)):
        return f"{journal.folder} holds another run than this fork. Choose another --run-dir."
    if not (found := differences(start, staged.recipe, staged.inputs)):
        return None
    return "\n".join(
        [
            f"{journal.folder} holds a run with other settings:",
            *(f"  {key}: {difference}" for key, difference in found.items()),
            "Change them back, or choose another --run-dir. To go on from its weights with new settings:",
            f"  stepwell fork {journal.quoted} --step {journal.commits.last_number()} KEY=VALUE --run-dir NEW",
        ]
    )


def _default_folder(staged: Staged, fork: ForkPoint | None) -> Path:
    runs, name = runs_folder(), staged.recipe.name
    suffixes = (folder.name.removeprefix(f"{name}-") for folder in runs.glob(f"{name}-*"))
    numbers = sorted((int(suffix) for suffix in suffixes if suffix.isdecimal()), reverse=True)
    for journal in (Journal(runs / f"{name}-{number}") for number in numbers):
        with suppress(StepwellError):
            end = journal.ending()
            is_open = journal.starts.last() and not (end and end.state == "completed")
            if is_open and bool(journal.header().parent) == bool(fork) and not _why_another_run(journal, staged, fork):
                return journal.folder
    candidates = (runs / f"{name}-{number}" for number in itertools.count(max(numbers, default=0) + 1))
    return next(folder for folder in candidates if not folder.exists())


@contextmanager
def _locked(folder: Path) -> Iterator[Journal]:
    journal = Journal(user_path(folder).resolve())
    folder, is_new = journal.folder, not journal.folder.exists()
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if journal.header_file.exists():
                journal.header()
            elif any(path.name != lock.LOCK and not path.name.startswith(files.PARTIAL) for path in folder.iterdir()):
                raise BadInput(f"{folder} is not empty, and holds no stepwell run. Choose another --run-dir.")
            stack.enter_context(lock.holding(folder / lock.LOCK))
        except lock.Taken:
            raise BadInput(
                f"{folder} is in use: another stepwell process is already running it. "
                f"Watch it with `stepwell status {journal.quoted}`, or stop it first."
            ) from None
        except OSError as error:
            raise BadInput(f"can't use {folder} as a run folder: {error.strerror}. Choose another --run-dir.") from None
        try:
            yield journal
        finally:
            if not journal.header_file.exists():  # refused before it began: leave nothing behind
                with suppress(OSError):
                    (folder / lock.LOCK).unlink()
                    if is_new:
                        folder.rmdir()
