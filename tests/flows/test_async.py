"""Async GRPO."""

import pytest

from stepwell.flows.prefect_client import using
from stepwell.records.fork import ForkPoint
from tests.inprocess import Fault, train
from tests.project import Project, final_state, mlflow_steps

pytestmark = pytest.mark.usefixtures("prefect")

ASYNC = "grpo.async_grpo.enabled=true"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model, prefect_server):
    project = Project(tmp_path_factory.mktemp("unbroken"), tiny_model)
    with using(prefect_server):
        project.runtime = train(project.recipe(ASYNC), project.run_dir)
    assert len({commit.fingerprint for commit in project.journal.commits}) == 4
    return project


def test_each_batch_is_one_version_old_and_is_collected_during_the_update_before_it(unbroken):
    assert [seal.sampled_from for seal in unbroken.journal.seals] == [0, 0, 1, 2]
    events = [event for step, event, *_ in unbroken.runtime.calls if step == 2]
    assert events.index("trainer.update") < events.index("generator.generate") < events.index("scorer.write_batch")
    errors = [commit.metrics["train/token_mult_prob_error"] for commit in unbroken.journal.commits]
    assert errors[0] < 1.001 and min(errors[1:]) > 1.05
    assert unbroken.journal.commits[2].settings.loss.use_importance_sampling_correction
    (warning,) = unbroken.runtime.warnings
    assert "step 2: sampler and trainer disagree" in warning


@pytest.mark.parametrize(
    ("faults", "replaced"),
    [
        ([Fault("generator.generate", 2)], ["generator"]),
        ([Fault("trainer.update", 3, "after")], ["trainer"]),
        ([Fault("scorer.score", 2, victim="store")], ["store"]),
        (
            [Fault("generator.generate", 2, victim=role) for role in ("store", "generator")],
            ["store", "generator", "trainer"],
        ),
        ([Fault("generator.generate", 2, victim=role) for role in ("trainer", "generator")], ["trainer", "generator"]),
        ([Fault("trainer.update", 2, "after", "reply lost")], ["trainer"]),
        ([Fault("journal.seals", 2, "before", victim="driver")], []),
        ([Fault("journal.seals", 3, "after", victim="driver")], []),
    ],
    ids=str,
)
def test_async_keeps_the_guarantees(project, unbroken, faults, replaced):
    runtime = train(project.recipe(ASYNC), project.run_dir, *faults)
    if runtime.driver_is_dead:
        train(project.recipe(ASYNC), project.run_dir)
    assert all(fault.fired for fault in faults) and final_state(project.run_dir) == final_state(unbroken.run_dir)
    assert [recovery["role"] for recovery in project.status()["recoveries"]] == replaced
    assert mlflow_steps(project.journal) == [1, 2, 3, 4] and project.status()["exact"]


def test_an_extended_run_and_a_fork_rebuild_the_version_that_their_first_batch_needs(project, unbroken):
    train(project.recipe(ASYNC, "grpo.max_num_steps=2"), project.run_dir)
    assert project.journal.seals.numbers() == [1, 2]
    train(project.recipe(ASYNC), project.run_dir)
    train(project.recipe(ASYNC), project.folder / "fork", fork=ForkPoint(unbroken.journal, 3))
    assert final_state(project.run_dir) == final_state(project.folder / "fork") == final_state(unbroken.run_dir)


def test_an_update_that_failed_unseen_is_never_built_upon(project):
    def fail_after_changing_the_weights(runtime):
        backend = runtime.current("trainer").host._worker.backend
        real = backend.train
        backend.train = lambda *args: (real(*args), vars(backend).pop("train"), 1 / 0)

    recipe = project.recipe(ASYNC, "grpo.max_num_steps=3")
    train(recipe, project.folder / "clean")
    faults = (
        Fault("trainer.update", 2, kind=fail_after_changing_the_weights),
        Fault("scorer.score", 2, kind="loses keys"),
    )
    train(recipe, project.run_dir, *faults)
    assert all(fault.fired for fault in faults) and final_state(project.run_dir) == final_state(
        project.folder / "clean"
    )
    assert "in the middle of an update" in project.status()["recoveries"][0]["cause"]
