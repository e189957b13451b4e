"""Real kills while two trainer ranks, in Ray actors, write a checkpoint."""

import pytest

from stepwell.records.checkpoints import Checkpoints
from tests.project import Project, final_state, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.extended]

TRAIN = (
    "train",
    "recipe.yaml",
    "--run-dir",
    "run",
    "policy.parallel.data=2",
    "policy.worker_extension_cls=mine.py:Mine",
)
WORKER = """
import os, signal, time
from pathlib import Path

import stepwell
from stepwell.records.files import HashingWriter

HERE = Path(__file__).parent


class Mine(stepwell.TrainerWorker):
    def __init__(self, setup):
        super().__init__(setup)
        write = HashingWriter.write

        def write_with_faults(stream, data):
            if stream.tell() and (HERE / "die").exists():
                (HERE / "die").rename(HERE / "died")
                os.kill(os.getpid(), signal.SIGKILL)
            if stream.tell() and (HERE / "stall").exists():
                (HERE / "stall").rename(HERE / "stalled")
                time.sleep(600)
            return write(stream, data)

        if self.rank == 1:
            HashingWriter.write = write_with_faults
"""


def test_a_rank_and_then_the_driver_are_killed_during_a_write(tmp_path_factory, tiny_model, prefect_server):
    clean, hit = (Project(tmp_path_factory.mktemp(name), tiny_model) for name in ("clean", "hit"))
    for project in (clean, hit):
        project.use(prefect_server)
        project.write("mine.py", WORKER)
    clean.cli(*TRAIN)
    assert len({commit.fingerprint for commit in clean.journal.commits}) == 4

    hit.write("die")
    hit.write("stall")  # strikes the write that makes up for the lost one
    driver = hit.start(*TRAIN)
    try:
        wait_until(lambda: (hit.folder / "stalled").exists() or driver.poll() is not None)
    finally:
        driver.kill()
    output = driver.communicate()[0]
    assert (hit.folder / "died").exists() and (hit.folder / "stalled").exists(), output
    assert Checkpoints(hit.run_dir).steps() == [] and list(hit.run_dir.glob("checkpoints/.partial-*"))
    hit.cli(*TRAIN)
    assert final_state(hit.run_dir) == final_state(clean.run_dir) and hit.status()["exact"]
    assert Checkpoints(hit.run_dir).steps() == [2, 4] and not list(hit.run_dir.rglob(".partial-*"))
