"""A second algorithm, which needs no generator and no rewards, runs on the same loop and recovers as GRPO does."""

from dataclasses import asdict

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from stepwell.configs.loss import LossConfig
from stepwell.dataplane.meta import KVBatchMeta, SampleKey
from stepwell.environments.datasets import Dataset
from stepwell.flows.session import ALGORITHMS
from stepwell.records import views
from stepwell.tasks.algorithm import Algorithm, Collected
from stepwell.workers.actors.scorer import ScorerWorker
from stepwell.workers.training.objectives import OBJECTIVES
from stepwell.workers.training.objectives.base import Objective
from tests.inprocess import Fault, train
from tests.project import final_state, mlflow_steps

pytestmark = pytest.mark.usefixtures("prefect")


class Imitation(Algorithm):
    """Teaches each row's answer."""

    is_on_policy = False

    def roles(self, recipe):
        return set()

    def collect(self, run, step, version):
        rows = run.plan.train_rows(step, range(run.recipe.algorithm.rows_per_step))
        batch = run.fleet.scorer.put_answers("train", rows, run.attempts.key_prefix("train"))
        return Collected(batch, {}, rows_used=len(rows))

    def validate(self, run, version):
        rows = run.plan.validation_rows()
        batch = run.fleet.scorer.put_answers("validation", rows, run.attempts.key_prefix("validation"))
        return batch, {"validation/rows": len(batch)}


class CrossEntropy(Objective):
    def weigh(self, samples):
        return dict.fromkeys(samples, 1 / sum(each.generated for each in samples.values()))

    def loss(self, batch):
        return -batch.logprobs, {"probability": batch.logprobs.exp()}


def put_answers(self, split, numbers, prefix):
    def ids(text):
        return np.array([4 + byte for byte in text.encode()], np.int32)

    groups = {}
    for group, row in enumerate(Dataset(self.setup.run_folder / "data", split).take(numbers)):
        prompt, answer = str(row.prompt), "It is " + str(row.answer) * (1 + group)
        groups[f"{prefix}/{group}"] = {
            "row": [asdict(row)],
            "prompt": [prompt],
            "prompt_ids": [ids(prompt)],
            "completion": [answer],
            "completion_ids": [ids(answer)],
        }
    self.client.write_groups(groups)
    lengths = ([len(each[name][0]) for each in groups.values()] for name in ("prompt_ids", "completion_ids"))
    columns = {name: name for name in groups[f"{prefix}/0"]}
    return KVBatchMeta((SampleKey(at, 0) for at in groups), columns, *lengths, {"group": range(len(groups))})


@pytest.fixture(autouse=True)
def in_place_of_grpo(monkeypatch):
    monkeypatch.setitem(ALGORITHMS, "grpo", Imitation)
    monkeypatch.setitem(OBJECTIVES, LossConfig, lambda settings, custom_loss: CrossEntropy())
    monkeypatch.setattr(ScorerWorker, "put_answers", put_answers, raising=False)


def test_it_trains_with_its_own_roles_batches_loss_and_validation(project, tiny_model):
    runtime = train(project.recipe(), project.run_dir)
    assert {actor.role for actor in runtime.actors} == {"store", "trainer", "scorer"} and not runtime.warnings
    model, losses = AutoModelForCausalLM.from_pretrained(tiny_model), []
    for sample in views.rollouts(project.journal, 1):
        prompt, answer = sample["prompt_ids"], sample["completion_ids"]
        labels = torch.tensor([[-100] * len(prompt) + answer])
        losses += [model(torch.tensor([prompt + answer]), labels=labels).loss.item()] * len(answer)
    first, last = (project.journal.metrics_of(step) for step in (1, 4))
    assert first["train/loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert last["train/loss"] < first["train/loss"] and last["train/probability"] > first["train/probability"]
    assert mlflow_steps(project.journal, "train/loss") == [1, 2, 3, 4]
    assert mlflow_steps(project.journal, "validation/rows") == [0, 2, 4]


def test_it_ends_with_the_same_weights_after_a_worker_and_the_driver_die(project):
    train(project.recipe(), project.folder / "unbroken")
    faults = Fault("trainer.update", 2, "after"), Fault("journal.seals", 4, "after", victim="driver")
    train(project.recipe(), project.run_dir, *faults)
    resumed = train(project.recipe(), project.run_dir)
    assert all(fault.fired for fault in faults) and resumed.count("scorer.write_batch") == 0
    assert final_state(project.run_dir) == final_state(project.folder / "unbroken")
    assert len({commit.fingerprint for commit in project.journal.commits}) == 4 and project.status()["exact"]
