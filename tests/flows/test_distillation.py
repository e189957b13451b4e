"""Whole runs of on-policy distillation, held to plain transformers and to unbroken runs."""

import shutil
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from stepwell.dataplane.meta import sample_of
from stepwell.errors import BadInput
from stepwell.flows.prefect_client import using
from stepwell.records.batches import Batches
from stepwell.records.fork import ForkPoint
from stepwell.records.identity import last_start, recipe_of
from stepwell.records.journal import Journal
from stepwell.records.no_signal import NoSignal
from stepwell.workers.actors.teacher import TeacherModel, TeacherWorker
from stepwell.workers.training.torch.backend import TorchTrainer
from tests.flows.test_episodes import AGENT
from tests.inprocess import Fault, train
from tests.optional import require
from tests.project import Project, final_state
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.usefixtures("prefect")

NO_REWARDS, ONE_STEP = "env.rewards=[]", "grpo.max_num_steps=1"
# With rewards, a KL term and two optimizer calls, so that every role exists and an update has a middle.
FULL = "loss_fn.reference_policy_kl_penalty=0.1", "policy.train_global_batch_size=3"
LAG = "grpo.async_grpo.enabled=true", "grpo.async_grpo.lag=2"
extended = pytest.mark.extended


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    return [
        save_tiny_model(tmp_path_factory.mktemp("teacher"), family, seed=seed, hidden_size=48)
        for seed, family in ((1, "llama"), (2, "qwen3"))
    ]


@pytest.fixture
def run(project, teachers):
    def start(*overrides, faults=(), folder=None, **options):
        recipe = project.recipe(f"distillation.teacher={teachers[0]}", *overrides)
        runtime = train(recipe, folder or project.run_dir, *faults, **options)
        assert all(fault.fired for fault in faults)
        return runtime

    return start


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model, teachers, prefect_server):
    project = Project(tmp_path_factory.mktemp("unbroken"), tiny_model)
    with using(prefect_server):
        train(project.recipe(f"distillation.teacher={teachers[0]}", *FULL), project.run_dir)
    return moved_state(project.run_dir)


def moved_state(run_dir):
    state = final_state(run_dir)
    assert len({fingerprint for _, fingerprint in state[1]}) == len(state[1]), "every step must move the weights"
    return state


def sealed(journal, step):
    batch = Batches(journal.folder).read(journal.seals[step])
    return [
        sample_of(batch.groups[group], row) | {name: values[i] for name, values in batch.tags.items()}
        for i, (group, row) in enumerate(batch.samples)
    ]


def plain_logprobs(model, sample, temperature=1.0):
    """Of the tokens that were sampled."""
    prompt, reply = (torch.tensor(sample[name].tolist()) for name in ("prompt_ids", "completion_ids"))
    logits = model(torch.cat([prompt, reply])[None]).logits[0, len(prompt) - 1 : -1] / temperature
    return logits.log_softmax(-1).gather(1, reply[:, None])[:, 0][sampled(sample)]


def sampled(sample):
    return torch.tensor(sample["is_generated"].tolist()) if "is_generated" in sample else slice(None)


def assert_step_one_equals_transformers(runtime, student, teacher_of, weight=1.0, temperature=1.0):
    """The run has one step and no clipping, so Adam's first moment is a tenth of the gradient."""
    model, losses, ratios = AutoModelForCausalLM.from_pretrained(student), [], []
    for sample in sealed(runtime.run.journal, 1):
        with torch.no_grad():
            teacher = plain_logprobs(teacher_of(sample), sample)
        assert torch.tensor(sample["teacher_logprobs"])[sampled(sample)] == pytest.approx(teacher, abs=1e-4)
        own = plain_logprobs(model, sample, temperature)
        ratios.append(own.detach() - teacher)
        losses.append(-(sample["advantage"] - weight * ratios[-1]) * (own - own.detach()).exp())
    (loss := torch.cat(losses).mean()).backward()
    metrics, backend = runtime.run.journal.metrics_of(1), runtime.current("trainer").host._worker.backend
    assert metrics["train/loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert metrics["train/teacher_kl"] == pytest.approx(torch.cat(ratios).mean().item(), abs=1e-4)
    assert metrics["train/grad_norm"] > 0.1
    for name, parameter in backend.model.named_parameters():
        gradient = 10 * backend.optimizer.state[parameter]["exp_avg"]
        torch.testing.assert_close(gradient, model.get_parameter(name).grad, atol=1e-4, rtol=1e-4)


def validation_samples():
    """A patch, and the samples that it finds the teacher to be asked about, by validation."""
    seen, log_ratios = [], TeacherWorker.log_ratios

    def spy(self, batch):
        rows = self.client.read(batch, list(batch.columns))
        seen.append([row | {"dataset": name} for row, name in zip(rows, batch.tags["dataset"], strict=True)])
        return log_ratios(self, batch)

    return mock.patch.object(TeacherWorker, "log_ratios", spy), seen


@torch.no_grad()
def plain_kl(student, teacher, samples, temperature=1.0):
    model = AutoModelForCausalLM.from_pretrained(student)
    ratios = [plain_logprobs(model, each, temperature) - plain_logprobs(teacher, each) for each in samples]
    return pytest.approx(torch.cat(ratios).mean().item(), abs=1e-4)


def test_with_rewards_loss_gradient_and_held_out_kl_equal_plain_transformers(run, project, tiny_model, teachers):
    teacher, (patch, seen) = AutoModelForCausalLM.from_pretrained(teachers[0]), validation_samples()
    settings = ONE_STEP, "policy.max_grad_norm=null", "policy.generation.temperature=0.7", "distillation.weight=0.5"
    with patch:
        runtime = run(*settings)
    assert any(sample["advantage"] for sample in sealed(project.journal, 1))
    assert_step_one_equals_transformers(runtime, tiny_model, lambda _: teacher, weight=0.5, temperature=0.7)
    before = project.journal.validations[0]
    assert before.metrics["validation/teacher_kl"] == plain_kl(tiny_model, teacher, seen[0], 0.7)
    assert [each["completion"] for each in seen[0]] != [each.completion for each in before.shown], "those are greedy"
    assert "validation/accuracy" in before.metrics


def test_each_dataset_learns_from_its_own_teacher_in_groups_of_one_with_no_rewards(run, project, tiny_model, teachers):
    shutil.copytree(teachers[0], project.folder / "copy")
    file, own = project.folder / "train.jsonl", {"a": "null", "b": teachers[1], "c": project.folder / "copy"}
    mixture = ", ".join(f"{{name: {n}, train: {file}, validation: {file}, teacher: {t}}}" for n, t in own.items())
    data = "data.train=null", "data.validation=null", f"data.mixture=[{mixture}]"
    shape = "grpo.num_prompts_per_step=6", "grpo.num_generations_per_prompt=1"
    patch, seen = validation_samples()
    with patch, mock.patch.object(TeacherModel, "__init__", autospec=True, side_effect=TeacherModel.__init__) as loads:
        runtime = run(*data, *shape, NO_REWARDS, ONE_STEP, "policy.max_grad_norm=null")
    models = {name: AutoModelForCausalLM.from_pretrained(teachers[name == "b"]) for name in own}
    assert {sample["dataset"] for sample in sealed(project.journal, 1)} == {*own}
    assert_step_one_equals_transformers(runtime, tiny_model, lambda sample: models[sample["dataset"]])
    assert loads.call_count == 2, "a copy is the same teacher"
    assert not runtime.count("scorer.score") and not runtime.warnings
    metrics = project.journal.validations[0].metrics
    of_b = [each for each in seen[0] if each["dataset"] == "b"]
    assert metrics["validation/datasets/b/teacher_kl"] == plain_kl(tiny_model, models["b"], of_b)
    assert not [name for name in project.journal.metrics_of(1) if "reward" in name or "accuracy" in name]


@pytest.mark.parametrize("rewards", [pytest.param("[environment]", marks=extended), "[]"])
def test_of_an_episode_only_the_sampled_tokens_learn_from_the_teacher(run, project, tiny_model, teachers, rewards):
    agent, (patch, seen) = project.write("agent.py", AGENT), validation_samples()
    with patch:
        runtime = run(f"env.agent={agent}:run", f"env.rewards={rewards}", ONE_STEP, "policy.max_grad_norm=null")
    teacher = AutoModelForCausalLM.from_pretrained(teachers[0])
    assert not all(sample["is_generated"].all() for sample in sealed(project.journal, 1))
    assert_step_one_equals_transformers(runtime, tiny_model, lambda _: teacher)
    assert project.journal.validations[0].metrics["validation/teacher_kl"] == plain_kl(tiny_model, teacher, seen[0])


FAULTS = [
    Fault("teacher.add_teacher_logprobs", 4, "after"),
    Fault("teacher.add_teacher_logprobs", 4),
    Fault("teacher.add_teacher_logprobs", 4, kind="hangs"),
    Fault("teacher.add_teacher_logprobs", 4, kind="freezes"),
    Fault("teacher.log_ratios", 3),
    Fault("trainer.update", 3, victim="teacher"),
    Fault("scorer.write_batch", 4, victim="teacher"),
    Fault("generator.generate", 4),
    Fault("scorer.score", 4),
    Fault("reference.add_reference_logprobs", 4),
    Fault("teacher.add_teacher_logprobs", 4, victim="store"),
    Fault("teacher.add_teacher_logprobs", 4, victim="trainer"),
]


@extended
@pytest.mark.parametrize("fault", FAULTS, ids=lambda f: f"{f.event}-{f.when}-{f.kind}-{f.victim}")
def test_a_lost_worker_is_replaced_and_the_weights_are_an_unbroken_run_s(run, project, unbroken, fault):
    run(*FULL, faults=[fault])
    assert final_state(project.run_dir) == unbroken and project.status()["exact"]
    (recovery,) = project.status()["recoveries"]
    assert recovery["role"] == (fault.victim or fault.event.partition(".")[0])
    assert ("recovery.deadlines.teacher" in recovery["cause"]) == (fault.kind == "hangs")


def test_a_teacher_is_loaded_again_only_if_lost_and_replay_does_not_call_it(run, project, unbroken):
    runtime = run(*FULL, faults=[Fault("teacher.add_teacher_logprobs", 2), Fault("trainer.update", 4)])
    assert [recovery["role"] for recovery in project.status()["recoveries"]] == ["teacher", "trainer"]
    assert final_state(project.run_dir) == unbroken
    assert runtime.count("trainer.update", 4) == 2, "step 3 is replayed"
    assert (runtime.count("teacher.add_teacher_logprobs"), runtime.count("teacher.start")) == (4, 2)


def test_a_run_resumes_with_its_teacher_wherever_that_lies_and_with_no_other(run, project, unbroken, teachers):
    first = shutil.copytree(teachers[0], project.folder / "first")
    death = Fault("journal.seals", 4, "after", victim="driver")
    run(*FULL, f"distillation.teacher={first}", faults=[death])
    with pytest.raises(BadInput, match=r"distillation\.teacher: was revision \w+, is now revision"):
        run(*FULL, f"distillation.teacher={teachers[1]}")
    (project.folder / "models").mkdir()
    moved = first.rename(project.folder / "models/first")
    with pytest.raises(BadInput, match=r"(?s)have moved.*resume \S+ distillation\.teacher=\S+first$"):
        train(recipe_of(last_start(project.journal)), project.run_dir, resuming=True)
    runtime = run(*FULL, f"distillation.teacher={moved}")
    assert final_state(project.run_dir) == unbroken
    assert not runtime.count("teacher.add_teacher_logprobs")


@extended
def test_a_fork_goes_on_with_the_same_teacher_or_with_a_run_s_folder_as_another(run, project, unbroken):
    run(*FULL)
    same, other = project.folder / "same", project.folder / "other"
    run(*FULL, folder=same, fork=ForkPoint(project.journal, 3))
    assert final_state(same) == unbroken
    run(*FULL, f"distillation.teacher={project.run_dir}", folder=other, fork=ForkPoint(project.journal, 3))
    steps = final_state(other)[1]
    assert steps[:3] == unbroken[1][:3] and steps[3] != unbroken[1][3]
    teacher = AutoModelForCausalLM.from_pretrained(project.journal.model)
    for sample in sealed(Journal(other), 4):
        assert sample["teacher_logprobs"] == pytest.approx(plain_logprobs(teacher, sample).detach(), abs=1e-4)


@extended
@pytest.mark.parametrize(
    "settings",
    [
        (*LAG, NO_REWARDS),
        (*LAG, "env.agent=AGENT:run", NO_REWARDS),
        ("policy.lora.enabled=true", *FULL),
        ("data_plane.backend=mooncake", NO_REWARDS),
        ("grpo.adv_estimator.name=reinforce_plus_plus", "loss_fn.use_kl_in_reward=true", *FULL),
    ],
    ids=["async", "async-episodes", "lora", "mooncake", "kl-in-reward"],
)
def test_other_features_recover_exactly_from_a_lost_teacher_and_trainer(run, project, settings):
    if "data_plane.backend=mooncake" in settings:
        require("mooncake")
    settings = [each.replace("AGENT", str(project.write("agent.py", AGENT))) for each in settings]
    run(*settings, folder=project.folder / "unbroken")
    run(*settings, faults=[Fault("teacher.add_teacher_logprobs", 1), Fault("trainer.update", 4)])
    assert final_state(project.run_dir) == moved_state(project.folder / "unbroken")


@extended
def test_under_offload_each_model_scores_with_the_device_to_itself(run, project, unbroken):
    present, seen, keep, logprobs = set(), [], TorchTrainer.keep_on_gpu, TeacherModel.logprobs

    def note_moves(self, *, weights, optimizer):
        (present.add if weights else present.discard)(self)
        keep(self, weights=weights, optimizer=optimizer)

    def note_company(self, samples):
        seen.append(present == {self.backend})
        return logprobs(self, samples)

    colocated = (f"policy.generation.colocated.{key}=true" for key in ("enabled", "offload"))
    with (
        mock.patch.object(TorchTrainer, "keep_on_gpu", note_moves),
        mock.patch.object(TeacherModel, "logprobs", note_company),
    ):
        runtime = run(*FULL, *colocated)
    assert seen == [True] * 7, "four steps and three validations"
    assert runtime.count("teacher.keep_on_gpu") and final_state(project.run_dir) == unbroken


@extended
def test_a_user_s_loss_gets_the_teacher_s_logprobs(run, project):
    code = """\
import stepwell

class Worker(stepwell.TrainerWorker):
    def loss(self, inputs):
        return inputs.logprobs - inputs.teacher_logprobs
"""
    run(f"policy.worker_extension_cls={project.write('worker.py', code)}:Worker", NO_REWARDS, ONE_STEP)
    metrics = project.journal.metrics_of(1)
    assert metrics["train/loss"] == pytest.approx(metrics["train/teacher_kl"]) and metrics["train/loss"] > 0.1


@extended
def test_equal_rewards_are_no_cause_for_alarm_and_the_kl_falls(run, project):
    project.write("rewards.py", "def score(completion):\n    return 1.0\n")
    sizes = "grpo.max_num_steps=20", "grpo.num_generations_per_prompt=64", "grpo.val_num_generations_per_prompt=64"
    runtime = run(*sizes, "grpo.val_period=0")
    moved_state(project.run_dir)
    assert not [warning for warning in runtime.warnings if "unequal" in warning]
    before, after = (project.journal.validations[step].metrics["validation/teacher_kl"] for step in (0, 20))
    assert after < 0.8 * before


@extended
def test_a_run_whose_replies_are_all_filtered_out_says_so(run):
    with pytest.raises(NoSignal, match="overlong_filtering"):
        run(NO_REWARDS, ONE_STEP, "grpo.overlong_filtering=true", "policy.generation.max_new_tokens=1")
