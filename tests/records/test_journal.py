import errno
import os
import random
from contextlib import suppress
from pathlib import Path

import pytest

from stepwell.configs.loader import load_recipe
from stepwell.configs.operations import CheckpointingConfig
from stepwell.dataplane.weights import Version
from stepwell.errors import BadInput, RunFailed
from stepwell.records import files
from stepwell.records.batches import Batch, Batches
from stepwell.records.checkpoints import Checkpoints, DamagedCheckpoint, prune
from stepwell.records.journal import Journal
from stepwell.records.schema import Commit, Recovery, Seal, Validation

SETTINGS = load_recipe("quickstart").update_settings()
RECORD = Recovery(step=1, role="trainer", cause='a "record": in text', seconds=1.5)


def take_step(journal, step):
    """The writes of one step, each only if the journal lacks it."""
    batches, checkpoints = Batches(journal.folder), Checkpoints(journal.folder)
    if step > 1 and step - 1 not in checkpoints.steps():
        checkpoints.write(
            Version(step - 1, "f"), lambda folder, _: (folder / "weights").write_bytes(bytes([step]) * 99)
        )
    if step not in journal.seals:
        digest = batches.write(step, Batch([{"text": [f"batch {step}"]}], [(0, 0)], [1], [1], {}))
        journal.seals.write(step, Seal(step=step, digest=digest, sampled_from=0, cursor=step, metrics={}, shown=[]))
    digest = journal.seals[step].digest
    commit = Commit(step=step, batch_digest=digest, cursor=step, fingerprint="f", settings=SETTINGS, metrics={})
    journal.commits.write(step, commit)


class PowerCut(BaseException):
    pass


class FailingDisk:
    """The power goes at the nth operation: a write is torn, nothing more happens, and unsynced data is lost."""

    def __init__(self, patch, rng):
        self.left, self.rng, self.unsynced = rng.randint(1, 60), rng, set()
        write, sync = Path.write_bytes, os.fsync

        def write_bytes(path, data):
            if self.left == 1:
                write(path, data[: rng.randrange(len(data))])
            self.tick()
            write(path, data)
            self.unsynced.add(path.stat().st_ino)

        def fsync(descriptor):
            self.tick()
            sync(descriptor)
            self.unsynced.discard(os.fstat(descriptor).st_ino)

        patch.setattr(Path, "write_bytes", write_bytes)
        patch.setattr(os, "fsync", fsync)
        for name in ("link", "rename", "replace", "unlink", "mkdir", "rmdir"):
            patch.setattr(os, name, self.guarded(getattr(os, name)))

    def guarded(self, operation):
        return lambda *args, **kwargs: self.tick() or operation(*args, **kwargs)

    def tick(self):
        self.left -= 1
        if self.left <= 0:
            raise PowerCut

    def lose_unsynced_data(self, folder):
        for file in folder.rglob("*"):
            if file.is_file() and file.stat().st_ino in self.unsynced:
                os.truncate(file, 0)


@pytest.mark.parametrize("seed", range(25))
def test_a_crash_at_any_write_loses_no_finished_step_and_leaves_nothing_half_made(tmp_path, seed):
    rng, journal, keep = random.Random(seed), Journal(tmp_path), CheckpointingConfig(keep_top_k=1, keep_last_batches=0)
    finished = crashes = 0
    while finished < 6:
        with pytest.MonkeyPatch.context() as patch, suppress(PowerCut):
            disk = FailingDisk(patch, rng)
            for step in range(journal.commits.last_number() + 1, 7):
                take_step(journal, step)
                finished = step
                prune(journal, keep)
        crashes += disk.left <= 0
        disk.lose_unsynced_data(tmp_path)
        journal.remove_partials()
        steps = [commit.step for commit in journal.commits]
        assert steps == list(range(1, len(steps) + 1)) and len(steps) >= finished
        finished, saved = len(steps), Checkpoints(tmp_path).steps()
        assert all(Checkpoints(tmp_path).verify(step) for step in saved)
        assert journal.seals.numbers() in (steps, [*steps, len(steps) + 1])
        for seal in journal.seals:
            if seal.step > [0, 0, *saved][-2]:
                assert Batches(tmp_path).read(seal).groups == [{"text": [f"batch {seal.step}"]}]
        assert not list(tmp_path.rglob(".partial-*"))
    assert crashes


@pytest.mark.parametrize("has_links", [True, False])
def test_a_record_is_written_once(tmp_path, monkeypatch, has_links):
    def refuse(*args):
        raise OSError(errno.EPERM, "no hard links here")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    series = Journal(tmp_path).recoveries
    series.write(1, RECORD)
    with pytest.raises(FileExistsError):
        series.write(1, RECORD.model_copy(update={"step": 2}))
    assert list(series) == [RECORD]


@pytest.mark.parametrize("damage", [lambda raw: raw[:-9], lambda raw: raw.replace(b"1.5", b"2.5"), lambda raw: b"[]"])
def test_a_damaged_record_is_an_error_that_names_its_file(tmp_path, damage):
    series = Journal(tmp_path).recoveries
    series.write(1, RECORD)
    series.file(1).write_bytes(damage(series.file(1).read_bytes()))
    with pytest.raises(RunFailed, match=r"recoveries/000001\.json is damaged"):
        series.last()


def test_a_metric_that_overflowed_is_left_out(tmp_path):
    series = Journal(tmp_path).validations
    series.write(0, Validation(step=0, method="m", metrics={"a": float("inf"), "b": 1}, shown=[]))
    assert series[0].metrics == {"b": 1}


def test_a_newer_format_is_refused(tmp_path):
    series = Journal(tmp_path).recoveries
    series.write(1, RECORD)
    series.file(1).write_bytes(series.file(1).read_bytes().replace(b'"format":1', b'"format":99'))
    with pytest.raises(BadInput, match="from a newer stepwell"):
        series.last()


@pytest.mark.parametrize("name", ["weights", "manifest.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-3] + b"xyz")])
def test_a_missing_or_changed_part_of_a_checkpoint_is_an_error(tmp_path, name, damage):
    take_step(Journal(tmp_path), 2)
    damage(Checkpoints(tmp_path).folder(1) / name)
    with pytest.raises(DamagedCheckpoint, match=name):
        Checkpoints(tmp_path).verify(1)


@pytest.mark.parametrize(
    ("settings", "checkpoints", "first_batch"),
    [
        ({"keep_top_k": 1}, [2, 5, 6], 1),
        ({"keep_top_k": 2, "higher_is_better": False}, [1, 3, 5, 6], 1),
        ({"keep_top_k": 3, "metric_name": "train/unmeasured"}, [4, 5, 6], 1),
        ({"keep_top_k": None, "keep_last_batches": 0}, [1, 2, 3, 4, 5, 6], 6),
        ({"keep_top_k": 1, "keep_last_batches": 4}, [2, 5, 6], 4),
    ],
)
def test_pruning_keeps_the_best_and_what_recovery_needs(tmp_path, settings, checkpoints, first_batch):
    journal = Journal(tmp_path)
    for step in range(1, 8):
        take_step(journal, step)
    for step, accuracy in {1: 0.1, 2: 0.9, 3: 0.2, 5: 0.5}.items():
        journal.validations.write(
            step, Validation(step=step, method="m", metrics={"validation/accuracy": accuracy}, shown=[])
        )
    prune(journal, CheckpointingConfig(**settings))
    assert Checkpoints(tmp_path).steps() == checkpoints
    assert [seal.step for seal in journal.seals if Batches(tmp_path).has(seal)] == list(range(first_batch, 8))


def test_a_full_disk_is_a_clear_error_and_leaves_the_old_folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/old").touch()
    with (
        pytest.raises(RunFailed, match=r"the disk is full .* can't write .*model"),
        files.new_folder(tmp_path / "model"),
    ):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "old"]
