"""What a lag of several steps asks of the recipe, the plan and retention."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
import yaml

from stepwell.cli.main import main
from stepwell.configs.loader import load_recipe, override_recipe, recipe_from
from stepwell.configs.operations import CheckpointingConfig
from stepwell.configs.recipe import Recipe
from stepwell.errors import BadInput
from stepwell.records.batches import Batch, Batches
from stepwell.records.checkpoints import Checkpoints, prune
from stepwell.records.fork import ForkPoint
from stepwell.records.identity import last_start, recipe_of
from stepwell.records.journal import Journal
from stepwell.records.plan import Plan, last_by_epochs, last_step
from stepwell.records.retention import BeyondRepair, check_resumable, retained_steps
from stepwell.records.schema import Header, Parent, Seal
from tests.configs.test_nemo import BASE
from tests.records.test_journal import take_step

START = last_start(Journal(Path(__file__).with_name("format-1")))
ASYNC, AGE = "grpo.async_grpo.enabled=true", "grpo.async_grpo.max_trajectory_age_steps"
DYNAMIC = "grpo.use_dynamic_sampling=true", "grpo.batch_multiplier=1.5", "grpo.dynamic_sampling_max_gen_batches=3"


def lagging(lag, *overrides):
    """The stored recipe of a released run, which has two prompts in a step, with a lag."""
    return override_recipe(recipe_of(START), [ASYNC, f"grpo.async_grpo.lag={lag}", *overrides])


def test_a_stored_recipe_takes_any_lag_and_so_does_its_fork():
    recipe = lagging(3)
    assert Recipe.model_validate(recipe.model_dump()) == recipe_from(recipe.public()) == recipe
    assert override_recipe(recipe, ["grpo.async_grpo.lag=5"]).grpo.lag == 5


def test_a_lag_without_effect_or_above_its_bound_is_refused():
    with pytest.raises(BadInput, match="`lag` has no effect unless `enabled` is true"):
        load_recipe("quickstart", ["grpo.async_grpo.lag=2"])
    with pytest.raises(BadInput, match="`lag` is 4, but `max_trajectory_age_steps` allows only 3"):
        override_recipe(lagging(3, f"{AGE}=3"), ["grpo.async_grpo.lag=4"])


def test_the_default_bound_counts_only_if_it_is_set_by_hand(tmp_path):
    (file := tmp_path / "r.yaml").write_text("defaults: quickstart\ngrpo: {async_grpo: {max_trajectory_age_steps: 1}}")
    two = ASYNC, "grpo.async_grpo.lag=2"
    for load in (lambda: load_recipe(file, two), lambda: lagging(2, f"{AGE}=1")):
        with pytest.raises(BadInput, match="`lag` is 2, but `max_trajectory_age_steps` allows only 1"):
            load()
    assert load_recipe(file, [*two, f"{AGE}=null"]).grpo.lag == load_recipe("quickstart", two).grpo.lag == 2
    assert recipe_from(load_recipe("quickstart").public(), two).grpo.lag == 2
    file.write_text(yaml.safe_dump(lagging(2).public()))  # as a run folder's recipe.yaml
    assert load_recipe(file).grpo.lag == 2


@pytest.mark.parametrize(("enabled", "lag"), [(True, 4), (False, 0)])
def test_nemo_s_age_bound_becomes_the_lag(tmp_path, enabled, lag):
    settings = yaml.safe_load(BASE)
    settings["grpo"]["async_grpo"] = {"enabled": enabled, "max_trajectory_age_steps": 4}
    (tmp_path / "nemo.yaml").write_text(yaml.safe_dump(settings))
    assert main(["convert", str(tmp_path / "nemo.yaml"), "-o", str(tmp_path / "ours.yaml")]) == 0
    assert load_recipe(tmp_path / "ours.yaml").grpo.lag == lag


def plan_of(folder, recipe, rows=12, parent=None):
    journal, train = Journal(folder), START.inputs.data["train"].model_copy(update={"rows": rows})
    journal.write_header(Header(run_id="run", parent=parent))
    return Plan(recipe, START.inputs.model_copy(update={"data": {"train": train}}), journal, 99)


def seal(plan, step, drawn):
    cursor = plan.journal.cursor_after(step - 1) + plan.rows_used(drawn)
    plan.journal.seals.write(step, Seal(step=step, digest="d", sampled_from=0, cursor=cursor, metrics={}, shown=[]))


@pytest.mark.parametrize(("overrides", "size", "draws"), [((), 2, 1), (DYNAMIC, 3, 3)])
def test_rows_do_not_depend_on_what_is_sealed_and_an_epoch_skips_none(tmp_path, overrides, size, draws):
    plan, steps = (
        plan_of(tmp_path, lagging(3, "grpo.max_num_epochs=1", "grpo.max_num_steps=99", *overrides)),
        12 // size,
    )
    ahead = [plan.train_rows(step, range(size * draws)) for step in range(1, steps + 1)]
    assert plan.rows_are_known_ahead and sorted(row for rows in ahead for row in rows[:size]) == list(range(12))
    assert set(Counter(row for rows in ahead for row in rows[size:]).values()) <= {draws - 1}
    for step, rows in enumerate(ahead, 1):
        assert last_step(plan.recipe, plan.inputs, plan.journal, step - 1) == steps
        assert [r for at in range(0, len(rows), size) for r in plan.train_rows(step, range(at, at + size))] == rows
        seal(plan, step, size * (1 + step % draws))
    assert last_by_epochs(plan.recipe, plan.inputs) == steps


def test_further_draws_keep_to_a_mixture_s_weights(tmp_path):
    mixture = "data.mixture=[{name: a, train: a/a, weight: 2}, {name: b, train: b/b, weight: 1}]"
    plan = plan_of(tmp_path, lagging(3, *DYNAMIC, "data.train=null", "data.validation=null", mixture))
    train = plan.inputs.data["train"]
    plan.inputs.data["train"] = train.model_copy(update={"parts": [train.model_copy(update={"rows": 6})] * 2})
    for step in (1, 5):
        assert sum(row < 6 for row in plan.train_rows(step, range(3))) == 2
        assert sum(row < 6 for row in plan.train_rows(step, range(3, 9))) == 4


def test_at_lag_1_dynamic_sampling_goes_on_from_the_last_draw_as_released(tmp_path):
    plan = plan_of(tmp_path, lagging(1, *DYNAMIC))
    seal(plan, 1, 6)
    assert not plan.rows_are_known_ahead and plan.train_rows(2, range(3)) == plan.train_rows(1, range(6, 9))


def test_a_fork_counts_its_own_batch_size_from_its_parent_s_cursor(tmp_path):
    order = plan_of(tmp_path / "any", lagging(1)).train_rows(1, range(30))
    parent = Parent(run_id="parent", folder="", step=1, cursor=7, mlflow_run_id=None)
    plan = plan_of(tmp_path / "fork", lagging(3, "grpo.num_prompts_per_step=5"), parent=parent)
    seal(plan, 1, 2)
    assert plan.train_rows(4, range(5)) == order[17:22]


@pytest.mark.parametrize(("lag", "period"), [(2, 1), (6, 1), (5, 2), (3, 4)])
def test_pruning_keeps_the_way_to_every_version_that_a_batch_needs_and_little_more(tmp_path, lag, period):
    journal, checkpoints = Journal(tmp_path), Checkpoints(tmp_path)
    for step in range(1, 25):
        take_step(journal, step)
        if (step - 1) % period:
            shutil.rmtree(checkpoints.folder(step - 1))
        prune(journal, CheckpointingConfig(keep_top_k=1, keep_last_batches=0), lag)
        assert set(range(max(0, step - lag), step + 1)) <= set(retained_steps(journal))
        assert len(checkpoints.steps()) <= 4
    assert min(seal.step for seal in journal.seals if Batches(tmp_path).has(seal)) > 24 - 2 * lag - 2 * period


def test_batches_ahead_are_no_sign_of_lost_commits(tmp_path):
    take_step(journal := Journal(tmp_path), 1)
    Batches(tmp_path).write(5, Batch([], [], [], [], {}))
    check_resumable(journal, 3)
    with pytest.raises(BeyondRepair, match="step 2 can't be rebuilt"):
        check_resumable(journal, 2)


def test_a_fork_gets_the_versions_of_its_lag_or_is_told_the_largest_lag_that_it_can_have(tmp_path):
    journal, child = Journal(tmp_path / "parent"), Journal(tmp_path / "child")
    journal.write_header(Header(run_id="parent"))
    journal.starts.append(START)
    for step in range(1, 10):
        take_step(journal, step)
    prune(journal, CheckpointingConfig(keep_top_k=6, keep_last_batches=0))  # checkpoints 3 to 8, and batches from 8
    fork = ForkPoint(journal, 8)
    with pytest.raises(BadInput, match=r"from step 2, .* set grpo\.async_grpo\.lag=5\."):
        fork.check_fits(lagging(8, "grpo.max_num_steps=20"), START.inputs)
    fork.check_fits(lagging(5, "grpo.max_num_steps=20"), START.inputs)
    fork.copy_to(child, START.inputs, 5)
    prune(child, CheckpointingConfig(keep_top_k=1, keep_last_batches=0), 5)
    assert retained_steps(child) == [0, *range(3, 9)]
