"""Background checkpoints of both trainers, on ranks that are real processes."""

import os
import resource
import signal
import threading
from unittest import mock

import pytest
import torch.distributed as dist

from stepwell.errors import RunFailed
from stepwell.records import checkpoints, files
from stepwell.records.checkpoints import Checkpoints, DamagedCheckpoint
from tests.optional import require
from tests.workers.actors.test_trainer import put_batch, start
from tests.workers.training.ranks import run_on_ranks
from tests.workers.training.support import assert_identical, contents, snapshot

LAYOUTS = [("torch", {"data": 2}), ("megatron", {"pipeline": 2}), ("megatron", {})]


@pytest.fixture
def on_ranks(tiny_model, tmp_path, backend, parallel):
    if backend == "megatron":
        require("megatron")

    def run(function, name, *args):
        return run_on_ranks(
            1 + len(parallel), _with_worker, function, tiny_model, tmp_path / name, backend, parallel, *args
        )

    return run


def _with_worker(function, model, folder, backend, parallel, *args):
    return function(start(model, folder, parallel, 0, backend=backend), *args)


def train(worker, step):
    return worker.update(step, put_batch(worker, step), "", worker.recipe.update_settings()).version


def save(worker, step):
    worker.save_checkpoint(step)
    worker.poll_checkpoint(wait=True)


def save_in_the_foreground(worker, first=1):
    if first > 1:
        worker.load_checkpoint(first - 1)
    return [(train(worker, step), save(worker, step))[0] for step in range(first, 4)]


def save_beside_an_update(worker):
    """The last rank's write stands still for a whole update, so the others wait for it in a collective meanwhile."""
    has_trained, hashed_file = threading.Event(), files.hashed_file

    def late(file):
        assert worker.rank < worker.world_size - 1 or has_trained.wait(60)
        return hashed_file(file)

    train(worker, 1)
    with (
        mock.patch.object(files, "hashed_file", late),
        mock.patch.object(files, "file_digest", wraps=files.file_digest) as read,
    ):
        worker.save_checkpoint(1)
        train(worker, 2)
        assert worker.poll_checkpoint(wait=False) == 1 and Checkpoints(worker.setup.run_folder).steps() == []
        dist.barrier()
        has_trained.set()
        assert worker.poll_checkpoint(wait=True) is None
    return {call.args[0].name for call in read.call_args_list}


def save_to_a_full_disk(worker):
    """A file size limit, on the last rank alone, stands in for a full disk."""
    train(worker, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if worker.rank == worker.world_size - 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(RunFailed, match=r"the disk is full .*step-000001"):
            save(worker, 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def die_while_saving(worker):
    train(worker, 1)
    save(worker, 1)
    train(worker, 2)
    if worker.rank == 1:
        mock.patch.object(files.HashingWriter, "write", lambda *_: os.kill(os.getpid(), signal.SIGKILL)).start()
    save(worker, 2)


@pytest.mark.parametrize(("backend", "parallel"), LAYOUTS)
def test_a_write_overlaps_an_update_reads_no_tensor_back_and_reports_a_full_disk(on_ranks, tmp_path):
    on_ranks(save_in_the_foreground, "plain")
    read_back = set().union(*on_ranks(save_beside_an_update, "overlapped"))
    plain, overlapped = (Checkpoints(tmp_path / name) for name in ("plain", "overlapped"))
    assert overlapped.verify(1).files == plain.verify(1).files != plain.verify(2).files
    assert {*overlapped.verify(1).files, "manifest.json"} == contents(overlapped.folder(1)).keys()
    assert read_back <= {"config.json", "generation_config.json", "metadata.json", ".metadata"}
    on_ranks(save_to_a_full_disk, "full")
    assert not list((tmp_path / "full/checkpoints").iterdir())


@pytest.mark.parametrize(("backend", "parallel"), LAYOUTS[:1])
def test_a_checkpoint_that_lacks_a_killed_rank_s_part_never_appears(on_ranks, tmp_path):
    versions = on_ranks(save_in_the_foreground, "unbroken")[0]
    with pytest.raises((EOFError, AssertionError), match=r"^$|rank 0 failed"):  # the pool's two ways to notice a death
        on_ranks(die_while_saving, "hit")
    hit, unbroken = (Checkpoints(tmp_path / name) for name in ("hit", "unbroken"))
    assert hit.steps() == [1]
    assert on_ranks(save_in_the_foreground, "hit", 2)[0] == versions[1:]
    assert len({version.fingerprint for version in versions}) == 3
    assert hit.verify(3).files == unbroken.verify(3).files


def test_a_write_that_is_still_under_way_when_the_trainer_is_parked_saves_the_same_bytes(tiny_model, tmp_path):
    save_in_the_foreground(start(tiny_model, tmp_path / "plain", {}, 0))
    worker, is_parked, hashed_file = start(tiny_model, tmp_path / "parked", {}, 0), threading.Event(), files.hashed_file
    train(worker, 1)
    with mock.patch.object(files, "hashed_file", lambda file: is_parked.wait(60) and hashed_file(file)):
        worker.save_checkpoint(1)
        worker.keep_on_gpu("nothing")
        is_parked.set()
        worker.poll_checkpoint(wait=True)
    assert Checkpoints(tmp_path / "parked").verify(1).files == Checkpoints(tmp_path / "plain").verify(1).files


def test_a_new_trainer_reads_its_moments_once_and_still_finds_damage_in_them(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_PIECE_BYTES", 1000)
    versions = save_in_the_foreground(start(tiny_model, tmp_path, {}, 0))
    worker, file = start(tiny_model, tmp_path, {}, 0), Checkpoints(tmp_path).folder(2) / "optimizer.safetensors"
    before, whole = snapshot(worker.backend), file.read_bytes()
    for damaged in (whole[:-1] + bytes([whole[-1] ^ 1]), whole[:-4], whole + b"more"):
        file.write_bytes(damaged)
        with pytest.raises(DamagedCheckpoint, match=file.name):
            worker.load_checkpoint(2)
    assert_identical(snapshot(worker.backend), before)
    assert not worker.backend.optimizer.state

    file.write_bytes(whole)
    with mock.patch.object(files, "file_digest", wraps=files.file_digest) as read:
        worker.load_checkpoint(2)
    names = {call.args[0].name for call in read.call_args_list}
    assert "model.safetensors" in names and (file.name in names) == (worker.backend.device.type != "cpu")
    assert train(worker, 3) == versions[2] != versions[1]
