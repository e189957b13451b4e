"""Async GRPO."""

import pytest

from stepwell.flows.prefect_client import using
from stepwell.records.batches import Batches
from stepwell.records.fork import ForkPoint
from stepwell.records.retention import retained_steps
from stepwell.records.rollouts import rollouts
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


LAG_3 = ASYNC, "grpo.async_grpo.lag=3", "grpo.max_num_steps=7", "grpo.val_period=4"
PRUNING = "checkpointing={save_period: 1, keep_top_k: 1, keep_last_batches: 0}"
DYNAMIC = "grpo.use_dynamic_sampling=true", "grpo.dynamic_sampling_max_gen_batches=4"


@pytest.fixture(scope="module")
def lagging(tmp_path_factory, tiny_model, prefect_server):
    project = Project(tmp_path_factory.mktemp("lagging"), tiny_model)
    with using(prefect_server):
        project.runtime = train(project.recipe(*LAG_3), project.run_dir)
    return project


def test_at_lag_3_each_batch_is_three_versions_old_and_validation_is_of_the_newest(lagging, unbroken):
    assert [seal.sampled_from for seal in lagging.journal.seals] == [0, 0, 0, 0, 1, 2, 3]
    assert [lagging.runtime.count("scorer.write_batch", step) for step in range(1, 8)] == [4, 1, 1, 1, 0, 0, 0]
    errors = [commit.metrics["train/token_mult_prob_error"] for commit in lagging.journal.commits]
    assert errors[0] < 1.001 and min(errors[1:]) > 1.05
    prompts = [
        [row["prompt"] for n in range(1, 5) for row in rollouts(each.journal, n)] for each in (lagging, unbroken)
    ]
    assert prompts[0] == prompts[1] and lagging.journal.validations.numbers() == [0, 4, 7]


def test_at_lag_3_a_pruned_run_survives_kills_of_generator_trainer_and_driver(project, lagging):
    faults = (
        Fault("generator.generate", 1, nth=4),
        Fault("trainer.update", 3, "after"),
        Fault("journal.seals", 4, victim="driver"),
    )
    train(project.recipe(*LAG_3, PRUNING), project.run_dir, *faults)
    train(project.recipe(*LAG_3, PRUNING), project.run_dir)
    assert all(fault.fired for fault in faults) and final_state(project.run_dir) == final_state(lagging.run_dir)
    assert project.status()["exact"] and 1 not in retained_steps(project.journal)
    assert [each.shown for each in project.journal.validations] == [each.shown for each in lagging.journal.validations]


@pytest.mark.extended
@pytest.mark.parametrize(
    "faults",
    [
        [Fault("generator.generate", 1, nth=3, victim=role) for role in ("store", "generator", "trainer")],
        [Fault("generator.generate", 4, victim=role) for role in ("store", "generator")],
        [Fault("trainer.update", 1, "after", "reply lost")],
        [Fault("trainer.update", 6, "after")],
        [Fault("journal.seals", 1, "after", victim="driver", nth=2)],
        [Fault("journal.seals", 1, "after", victim="driver", nth=4)],
        [Fault("journal.commits", 4, victim="driver")],
    ],
    ids=str,
)
def test_lag_3_keeps_the_guarantees(project, lagging, faults):
    if train(project.recipe(*LAG_3, PRUNING), project.run_dir, *faults).driver_is_dead:
        train(project.recipe(*LAG_3, PRUNING), project.run_dir)
    assert all(fault.fired for fault in faults) and final_state(project.run_dir) == final_state(lagging.run_dir)


@pytest.mark.extended
def test_at_lag_3_a_pruned_run_can_be_extended_and_forked(project, lagging):
    for steps in (2, 6, 7):
        train(project.recipe(*LAG_3, PRUNING, f"grpo.max_num_steps={steps}"), project.run_dir)
        if steps == 6:
            train(project.recipe(*LAG_3, PRUNING), project.folder / "late", fork=ForkPoint(project.journal, 6))
    train(project.recipe(*LAG_3), project.folder / "early", fork=ForkPoint(lagging.journal, 2))
    for folder in ("run", "late", "early"):
        assert final_state(project.folder / folder) == final_state(lagging.run_dir)


@pytest.mark.extended
def test_a_fork_may_raise_the_lag(project, unbroken):
    train(project.recipe(*LAG_3), project.run_dir, fork=ForkPoint(unbroken.journal, 4))
    assert [seal.sampled_from for seal in project.journal.seals] == [0, 0, 1, 2, 1, 2, 3]


@pytest.mark.extended
def test_at_lag_3_a_damaged_batch_ahead_is_sampled_again_from_its_own_version(project, lagging):
    recipe = project.recipe(*LAG_3, PRUNING)
    train(recipe, project.run_dir, Fault("journal.commits", 5, "after", victim="driver"))
    Batches(project.run_dir).file(6, project.journal.seals[6].digest).write_bytes(b"damaged")
    train(recipe, project.run_dir)
    assert final_state(project.run_dir) == final_state(lagging.run_dir)


@pytest.mark.extended
def test_at_lag_3_the_time_limit_and_early_stopping_end_at_a_commit(project, lagging):
    recipe = project.recipe(*LAG_3, PRUNING, "checkpointing.checkpoint_must_save_by=00:00:00:01")
    for step in (1, 2):
        train(recipe, project.run_dir)
        assert (project.status()["step"], project.journal.seals.last_number()) == (step, step + 3)
    stopping = "grpo.val_period=3", "grpo.stop_at_validation_threshold=0"
    train(project.recipe(*LAG_3, PRUNING, *stopping), project.run_dir)
    assert (project.status()["state"], project.status()["step"]) == ("completed", 3)
    train(project.recipe(*LAG_3, PRUNING), project.run_dir)
    assert final_state(project.run_dir) == final_state(lagging.run_dir)


@pytest.mark.extended
def test_at_lag_3_dynamic_sampling_repeats_exactly_and_ends_with_its_epochs(project):
    project.write("rewards.py", "def score(completion_ids):\n    return float(sum(completion_ids) % 4 == 0)\n")
    recipe = project.recipe(*LAG_3, *DYNAMIC, "grpo.max_num_epochs=2")
    runtime = train(recipe, project.folder / "clean")
    faults = Fault("generator.generate", 1, nth=5), Fault("journal.seals", 2, victim="driver")
    train(recipe, project.run_dir, *faults)
    train(recipe, project.run_dir)
    assert all(fault.fired for fault in faults)
    assert final_state(project.run_dir) == final_state(project.folder / "clean")
    assert runtime.count("scorer.score") > 5 + 3  # some batches drew again
    assert [seal.cursor for seal in project.journal.seals] == [2, 4, 6, 8, 10]
