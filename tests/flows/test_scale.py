"""Replicas, LoRA and worker extensions in whole runs."""

import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from stepwell.configs.loader import override_recipe
from stepwell.errors import BadInput
from stepwell.records import views
from stepwell.records.fork import ForkPoint
from stepwell.workers.actors.extension import check_trainer
from stepwell.workers.actors.user_code import gather_code, with_local_code
from tests.inprocess import Fault, train
from tests.project import final_state

pytestmark = pytest.mark.usefixtures("prefect")

WORKER = """
import stepwell


class Mine(stepwell.TrainerWorker):
    def loss(self, inputs):
        return 3 * super().loss(inputs)


class Unrelated:
    pass


class Picky(stepwell.TrainerWorker):
    def __init__(self):
        pass
"""


def test_replicas_share_the_work_sample_what_one_would_and_are_replaced_singly(project):
    settings = ("grpo.max_num_steps=2", "grpo.num_prompts_per_step=3")
    train(project.recipe(*settings), project.folder / "one")
    recipe = project.recipe(*settings, "recovery.max_attempts=4", "policy.generation.replicas=2", "env.num_workers=2")
    faults = Fault("generator.generate", 2, nth=2), Fault("scorer.score", 2, nth=2), Fault("trainer.update", 2)
    runtime = train(recipe, project.run_dir, *faults)
    assert all(fault.fired for fault in faults)
    assert [each["cause"].split(" (")[0] for each in project.status()["recoveries"]] == [
        "the generator of rank 1",
        "the scorer of rank 1",
        "the trainer",
    ]
    assert [len(batch) for step, event, _, batch in runtime.calls if (step, event) == (1, "generator.generate")][
        -2:
    ] == [6, 3]
    alone = type(project.journal)(project.folder / "one")
    assert list(views.rollouts(project.journal, 2)) == list(views.rollouts(alone, 2))
    assert project.status()["fingerprint"] == views.status(alone)["fingerprint"]


def test_lora_moves_only_adapters_needs_no_reference_worker_and_recovers(project, tiny_model):
    recipe = project.recipe("policy.lora={enabled: true, dim: 2}", "loss_fn.reference_policy_kl_penalty=0.1")
    train(recipe, project.folder / "clean")
    runtime = train(recipe, project.run_dir, fault := Fault("trainer.update", 4, "after"))
    assert fault.fired and final_state(project.run_dir) == final_state(project.folder / "clean")
    with pytest.raises(BadInput, match="a fork with LoRA can't change it"):
        train(override_recipe(recipe, ["grpo.seed=1"]), project.folder / "fork", fork=ForkPoint(project.journal, 1))
    assert "reference" not in {actor.role for actor in runtime.actors}
    first, *_, last = (commit.metrics for commit in project.journal.commits)
    assert first["train/kl_penalty"] == pytest.approx(0, abs=1e-9) and last["train/kl_penalty"] > 1e-4
    assert last["train/token_mult_prob_error"] < 1.001
    shared = runtime.current("trainer").host._worker._weight_sender._segment.memory
    assert len(shared) < (tiny_model / "model.safetensors").stat().st_size / 4

    base, ids = AutoModelForCausalLM.from_pretrained(tiny_model), torch.arange(9)[None]
    before = base(ids).logits
    adapted = PeftModel.from_pretrained(base, project.journal.adapter)(ids).logits
    merged = AutoModelForCausalLM.from_pretrained(project.journal.model)(ids).logits
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(merged, before, atol=1e-2)


def test_an_extension_s_loss_is_trained_on_and_survives_a_rebuild(project):
    project.write("mine.py", WORKER)
    settings = ("grpo.max_num_steps=2", "policy.max_grad_norm=null")
    train(project.recipe(*settings), project.folder / "plain")
    recipe = project.recipe(*settings, f"policy.worker_extension_cls={project.folder}/mine.py:Mine")
    runtime = train(recipe, project.run_dir, fault := Fault("trainer.update", 2))
    assert fault.fired and project.status()["exact"]
    assert type(runtime.current("trainer").host._worker).__name__ == "Mine"
    plain = type(project.journal)(project.folder / "plain").metrics_of(1)["train/grad_norm"]
    assert project.journal.metrics_of(1)["train/grad_norm"] == pytest.approx(3 * plain, rel=1e-4)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("mine.py:Min", "has no Min. Did you mean Mine"),
        ("mine.py:Unrelated", "subclass of stepwell.TrainerWorker"),
        ("mine.py:Picky", r"__init__ must take \(self, setup\)"),
        ("mine.py", "write file.py:Class"),
        ("gone.py:Mine", "there is no file"),
        ("no.such.Module", "No module named 'no'"),
        ("broken.py:Mine", "broken.py, line 2: ZeroDivisionError"),
    ],
)
def test_a_bad_extension_is_refused_with_the_remedy(project, tiny_model, monkeypatch, spec, message):
    monkeypatch.chdir(project.folder)
    project.write("mine.py", WORKER)
    project.write("broken.py", "import stepwell\n1 / 0")
    with pytest.raises(BadInput, match=f"policy.worker_extension_cls: .*{message}"):
        check_trainer(project.recipe(f"policy.worker_extension_cls={spec}").policy, tiny_model)


def test_a_node_without_the_user_s_folder_gets_a_copy_of_the_code(project, tiny_model):
    project.write("mine.py", WORKER)
    recipe = project.recipe(f"policy.worker_extension_cls={project.folder}/mine.py:Mine")
    code = gather_code(recipe)
    assert with_local_code(recipe, code) is recipe
    shutil.rmtree(project.folder)
    moved = with_local_code(recipe, code)
    check_trainer(moved.policy, tiny_model)
    assert moved.env.rewards[0].function.endswith(recipe.env.rewards[0].function) and moved.env != recipe.env
