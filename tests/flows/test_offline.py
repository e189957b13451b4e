"""SFT and DPO run on the one loop, start only the workers that they need, and recover as GRPO does."""

from functools import cache

import pytest

from stepwell.errors import BadInput
from stepwell.flows.evaluation_inputs import stage_evaluation
from stepwell.flows.prefect_client import using
from stepwell.records import views
from stepwell.records.batches import Batches
from tests.flows.offline import ROWS, WITH_REWARDS, assistant, offline_project, user
from tests.inprocess import Fault, Runtime, train
from tests.optional import require
from tests.project import final_state, mlflow_steps

pytestmark = pytest.mark.usefixtures("prefect")

BASIC = {"store", "trainer", "scorer"}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model, prefect_server):
    """Sampled validation changes no weight, so the runs with rewards are compared with this one too."""

    @cache
    def run(kind):
        project = offline_project(tmp_path_factory.mktemp(kind), tiny_model, kind)
        with using(prefect_server):
            project.runtime = train(project.recipe(), project.run_dir)
        assert len({commit.fingerprint for commit in project.journal.commits}) == 4
        return project

    return run


def roles(runtime):
    return {actor.role for actor in runtime.actors}


def losses(project):
    return [each.metrics["validation/loss"] for each in project.journal.validations]


@pytest.mark.parametrize(("kind", "others"), [("sft", set()), ("dpo", {"reference"})])
def test_without_rewards_there_is_no_generator_and_the_loss_falls(unbroken, kind, others):
    project = unbroken(kind)
    assert roles(project.runtime) == BASIC | others and not project.runtime.warnings
    assert losses(project) == sorted(losses(project), reverse=True)
    assert mlflow_steps(project.journal, "train/loss") == [1, 2, 3, 4]
    assert mlflow_steps(project.journal, "validation/loss") == [0, 2, 4]


FAULTS = {
    "sft": [
        ("scorer.put_examples", 2, {"when": "after"}),
        ("trainer.validation_loss", 3, {}),
        ("generator.generate", 3, {}),
        ("trainer.update", 4, {"victim": "store"}),
    ],
    "dpo": [
        ("reference.add_reference_logprobs", 1, {"when": "after"}),
        ("trainer.update", 2, {"when": "after"}),
        ("reference.add_reference_logprobs", 3, {"victim": "store"}),
        ("scorer.write_batch", 4, {}),
    ],
}


@pytest.mark.parametrize("kind", FAULTS)
def test_the_weights_are_the_same_after_every_role_and_the_driver_die(tmp_path, tiny_model, unbroken, kind):
    project = offline_project(tmp_path, tiny_model, kind)
    faults = [Fault(event, step, **others) for event, step, others in FAULTS[kind]]
    faults.append(Fault("journal.commits", 4, victim="driver"))
    recipe = project.recipe(*(each.replace("rewards.py", str(tmp_path / "rewards.py")) for each in WITH_REWARDS))
    train(recipe, project.run_dir, *faults)
    resumed = train(recipe, project.run_dir)
    assert all(fault.fired for fault in faults) and resumed.count("scorer.write_batch") == 0
    assert {each["role"] for each in project.status()["recoveries"]} >= BASIC
    assert final_state(project.run_dir) == final_state(unbroken(kind).run_dir) and project.status()["exact"]
    assert losses(project) == losses(unbroken(kind))
    assert mlflow_steps(project.journal, "validation/accuracy") == [0, 2, 4]


def test_dpo_with_lora_takes_its_reference_from_the_trainer_on_mooncake(tmp_path, tiny_model, unbroken):
    require("mooncake")
    project = offline_project(tmp_path, tiny_model, "dpo")
    settings = "policy.lora.enabled=true", "data_plane.backend=mooncake", "policy.train_global_batch_size=1"
    runtime = train(project.recipe(*settings, "dpo.max_num_steps=2"), project.run_dir)
    assert roles(runtime) == BASIC and losses(project)[1] < losses(project)[0]
    batches = (Batches(each.run_dir).read(each.journal.seals[2]) for each in (project, unbroken("dpo")))
    ours, theirs = (
        [x for pair in each.groups for reply in pair["reference_logprobs"] for x in reply] for each in batches
    )
    assert ours == pytest.approx(theirs, abs=1e-5)


def test_a_long_row_is_left_out_and_counted_and_the_batch_stays_full(tmp_path, tiny_model):
    rows = [*ROWS["sft"][:3], {"messages": [user("Talk."), assistant("blah " * 200)]}]
    project = offline_project(tmp_path, tiny_model, "sft", rows)
    train(project.recipe("sft.batch_size=3", "sft.max_num_epochs=2", "env.num_workers=2"), project.run_dir)
    commits = list(project.journal.commits)
    assert commits[-1].cursor >= 8 > commits[-2].cursor
    assert sum(each.metrics["train/too_long_rows"] for each in commits) == commits[-1].cursor - 3 * len(commits) > 0
    for commit in commits:
        samples = list(views.rollouts(project.journal, commit.step))
        assert len(samples) == 3 and not any("blah" in each["completion"] for each in samples)
        assert commit.metrics["train/trained_tokens"] == sum(sum(each["is_generated"]) for each in samples)


def test_a_mixture_has_a_loss_for_each_dataset_and_a_low_loss_ends_the_run(tmp_path, tiny_model, unbroken):
    project = offline_project(tmp_path, tiny_model, "sft")
    parts = {
        name: project.write_rows(f"{name}.jsonl", rows)
        for name, rows in (("a", ROWS["sft"][:1]), ("b", ROWS["sft"][1:]))
    }
    mixture = ", ".join(f"{{name: {name}, train: {file}, validation: {file}}}" for name, file in parts.items())
    at_start = losses(unbroken("sft"))[0]
    stop = "sft.stop_at_validation_metric=loss", f"sft.stop_at_validation_threshold={at_start - 0.01}"
    train(
        project.recipe("data.train=null", "data.validation=null", f"data.mixture=[{mixture}]", *stop), project.run_dir
    )
    first = project.journal.validations[0].metrics
    low, high = sorted(first[f"validation/datasets/{name}/loss"] for name in parts)
    assert low < first["validation/loss"] < high and first["validation/loss"] == pytest.approx(at_start, rel=1e-5)
    assert project.journal.commits.last_number() == 2 and project.status()["state"] == "completed"


def test_a_trainer_with_a_grpo_loss_of_its_own_is_refused(tmp_path, tiny_model):
    project = offline_project(tmp_path, tiny_model, "sft")
    code = "import stepwell\nclass Own(stepwell.TrainerWorker):\n    def loss(self, inputs): return -inputs.logprobs"
    with pytest.raises(BadInput, match="Own replaces `loss`, which is GRPO's"):
        train(project.recipe(f"policy.worker_extension_cls={project.write('own.py', code)}:Own"), project.run_dir)


def test_evaluating_a_dpo_run_against_another_reference_than_its_own_warns(unbroken):
    run, runtime = unbroken("dpo"), Runtime([])
    for overrides in ([], [f"policy.model_name={unbroken('sft').run_dir}"]):
        with stage_evaluation(run.recipe(*overrides), run.run_dir, runtime):
            assert ["trained against other weights" in each for each in runtime.warnings] == [True] * len(overrides)
