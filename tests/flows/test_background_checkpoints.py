"""A checkpoint is written while training goes on, and a kill at any moment of that loses nothing."""

import errno
import threading

import pytest
from transformers import AutoModelForCausalLM

from stepwell.errors import Gone, RunFailed
from stepwell.flows.prefect_client import using
from stepwell.records import checkpoints, files
from stepwell.records.checkpoints import Checkpoints
from stepwell.records.fork import ForkPoint
from stepwell.workers.actors.rebuild import export_step
from stepwell.workers.training.torch.loan import Loan
from tests.inprocess import DriverKilled, Fault, Runtime, train
from tests.project import Project, final_state
from tests.workers.training.support import assert_identical

pytestmark = pytest.mark.usefixtures("prefect")

# Step 3 opens with the checkpoint of step 2. Each moment is the nth call of a function in the writer's thread.
MOMENTS = {
    "during the write": (files.HashingWriter, "write", 5),
    "between the files": (files, "hashed_file", 2),
    "before the manifest": (checkpoints, "encode_record", 1),
    "after the manifest": (files, "remove", 1),
}


class Background(Runtime):
    waits_for_checkpoints = False

    def __init__(self, *faults):
        super().__init__(faults)
        self.reported = []

    def on_checkpoint(self, step):
        assert self.run.checkpoints.verify(step)
        self.reported.append(step)


class Pause:
    """Stops the first checkpoint's thread at a moment. Left there, it is as good as killed: it cleans nothing up."""

    def __init__(self, monkeypatch, moment):
        owner, name, self._calls_left = MOMENTS[moment]
        self._reached, self._released, self._error = threading.Event(), threading.Event(), None
        function = getattr(owner, name)

        def paused(*args):
            if threading.current_thread().name == "checkpoint":
                self._calls_left -= 1
                if self._calls_left == 0:
                    self._thread = threading.current_thread()
                    self._reached.set()
                    self._released.wait()
                    if self._error:
                        raise self._error
            return function(*args)

        monkeypatch.setattr(owner, name, paused)

    def reach(self, _=None):
        assert self._reached.wait(60)

    def release(self, _=None, error=None):
        self.reach()
        self._error = error
        self._released.set()
        self._thread.join()


@pytest.fixture
def pause(monkeypatch):
    pauses = []
    yield lambda moment="during the write": pauses.append(Pause(monkeypatch, moment)) or pauses[-1]
    for each in pauses:
        each.release(error=DriverKilled())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model, prefect_server):
    project = Project(tmp_path_factory.mktemp("unbroken"), tiny_model)
    with using(prefect_server):
        train(project.recipe(), project.run_dir)
    assert len({commit.fingerprint for commit in project.journal.commits}) == 4, "every step must move the weights"
    return project


def run(project, *faults, settings=()):
    return train(project.recipe(*settings), project.run_dir, runtime=Background(*faults))


def saved(project):
    return Checkpoints(project.run_dir).steps()


def assert_as_unbroken(project, unbroken, *faults):
    """Every checkpoint too, byte for byte."""
    assert all(fault.fired for fault in faults)
    assert final_state(project.run_dir) == final_state(unbroken.run_dir) and project.status()["exact"]
    assert saved(project) == [2, 4] and not list(project.run_dir.rglob(".partial-*"))
    ours, theirs = Checkpoints(project.run_dir), Checkpoints(unbroken.run_dir)
    assert all(ours.verify(step).files == theirs.verify(step).files for step in (2, 4))


@pytest.mark.parametrize(
    ("victim", "moment"),
    [("trainer", moment) for moment in MOMENTS]
    + [pytest.param("driver", at, marks=() if at == "after the manifest" else pytest.mark.extended) for at in MOMENTS],
)
def test_a_kill_during_the_write_loses_nothing(project, unbroken, pause, moment, victim):
    def check(_):
        paused.reach()
        assert saved(project) == [] and list(project.run_dir.glob("checkpoints/.partial-*/model.safetensors"))

    paused = pause(moment)
    faults = Fault("trainer.update", 4, kind=check), Fault("trainer.update", 4, victim=victim)
    runtime = run(project, *faults)
    if victim == "driver":
        runtime = run(project)
    assert_as_unbroken(project, unbroken, *faults)
    assert runtime.count("trainer.load_checkpoint") == 0 and runtime.reported == [2, 4]


@pytest.mark.parametrize("death", [Gone("died"), DriverKilled()], ids=["trainer", "driver"])
def test_a_kill_during_the_snapshot_loses_nothing(project, unbroken, monkeypatch, death):
    def die_in_the_snapshot(runtime):
        def half(loan, tensors):
            monkeypatch.setattr(Loan, "lend", lend)
            lend(loan, dict(list(tensors.items())[::2]))
            runtime.driver_is_dead = isinstance(death, DriverKilled)
            raise death

        monkeypatch.setattr(Loan, "lend", half)

    lend, fault = Loan.lend, Fault("trainer.save_checkpoint", 3, kind=die_in_the_snapshot)
    if run(project, fault).driver_is_dead:
        assert (project.status()["step"], saved(project)) == (2, [])
        run(project)
    else:
        assert [each["role"] for each in project.status()["recoveries"]] == ["trainer"]
    assert_as_unbroken(project, unbroken, fault)


def test_training_and_export_go_on_beside_a_write_which_holds_the_earlier_state(project, unbroken, pause):
    def read_the_run(runtime):
        paused.reach()
        assert saved(project) == runtime.reported == []
        ForkPoint(project.journal, 2).check_retained()
        export_step(project.journal, 2, project.folder / "export", False, pytest.fail)
        paused.release()

    paused, fault = pause(), Fault("trainer.update", 4, "after", kind=read_the_run)
    runtime = run(project, fault)
    assert_as_unbroken(project, unbroken, fault)
    assert runtime.reported == [2, 4]
    folders = project.folder / "export", Checkpoints(project.run_dir).folder(2)
    assert_identical(*(AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in folders))


def test_a_step_s_retry_leaves_its_checkpoint_under_way(project, unbroken, pause):
    paused = pause()
    faults = Fault("generator.generate", 3, victim="store"), Fault("trainer.update", 3, kind=paused.release)
    runtime = run(project, *faults)
    assert_as_unbroken(project, unbroken, *faults)
    assert runtime.count("trainer.poll_checkpoint", step=3) == 1, (
        "by the retry, since the first attempt knew of no write"
    )
    assert runtime.count("trainer.save_checkpoint") == 2


def test_the_next_driver_prunes_for_a_checkpoint_that_became_durable_as_the_last_one_died(project):
    settings = ["checkpointing={save_period: 1, keep_top_k: 1, keep_last_batches: 0}", "data.validation=null"]
    fault = Fault("trainer.save_checkpoint", 4, "after", victim="driver")
    train(project.recipe(*settings), project.run_dir, fault)
    assert fault.fired and saved(project) == [1, 2, 3]
    runtime = run(project, fault := Fault("trainer.update", 4, victim="driver"), settings=settings)
    assert fault.fired and saved(project) == [2, 3] and runtime.reported == [3]
    assert sorted(int(file.name[:6]) for file in (project.run_dir / "batches").iterdir()) == [3, 4]


def test_a_full_disk_stops_the_next_step_with_a_clear_message(project, unbroken, pause):
    paused, full = pause(), OSError(errno.ENOSPC, "No space left on device")
    fault = Fault("trainer.update", 3, kind=lambda _: paused.release(error=full))
    with pytest.raises(RunFailed, match=r"the disk is full .*: can't write .*step-000002\. Free some space"):
        run(project, fault)
    assert project.status()["step"] == 3 and not list((project.run_dir / "checkpoints").iterdir())
    run(project)
    assert_as_unbroken(project, unbroken, fault)


def test_a_write_that_keeps_failing_uses_up_one_step_s_attempts(project, monkeypatch):
    def refuse(stream, data):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(files.HashingWriter, "write", refuse)
    with pytest.raises(RunFailed, match=r"gave up after step 3, .*Input/output error"):
        train(project.recipe(), project.run_dir)
