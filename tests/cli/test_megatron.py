"""Whole runs on Megatron's pipeline stages, in Ray actors."""

import os
import signal
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from tests.optional import require
from tests.project import Project
from tests.workers.training.support import fingerprint_of

pytestmark = pytest.mark.slow

GAME = Path(__file__).parents[2] / "examples/game/game.py"
TRAIN = ("train", "mine.yaml", "--run-dir", "run")
RECIPE = """
defaults: [recipe.yaml, gspo]
policy: {backend: megatron, parallel: {pipeline: 2}, train_global_batch_size: 3, scheduler: {name: cosine}}
grpo: {max_num_steps: 8, seq_logprob_error_threshold: 2}
checkpointing: {save_period: 3}
"""


def test_pipeline_stages_train_on_the_episodes_that_vllm_generates_with_their_weights(project, prefect_server):
    require("megatron")
    require("vllm")
    project.use(prefect_server)
    project.write("mine.yaml", RECIPE)
    game = f"env.environment={GAME}:GuessTheNumber", "grpo.max_rollout_turns=2"
    project.cli(*TRAIN, "policy.generation.backend=vllm", "grpo.max_num_steps=3", *game)
    assert project.journal.metrics_of(3)["train/mean_turns"] > 1 and project.status()["exact"]
    fingerprints = [commit.fingerprint for commit in project.journal.commits]
    assert len(set(fingerprints)) == 3 and project.journal.metrics_of(3)["train/token_mult_prob_error"] < 1.001
    exported = AutoModelForCausalLM.from_pretrained(project.journal.model)
    assert fingerprint_of(exported.named_parameters(), "sum") == fingerprints[-1]


@pytest.mark.extended
def test_a_killed_pipeline_stage_recovers_to_the_clean_fingerprint(tmp_path_factory, tiny_model, prefect_server):
    require("megatron")
    clean, hit = (Project(tmp_path_factory.mktemp(name), tiny_model) for name in ("clean", "hit"))
    for project in (clean, hit):
        project.use(prefect_server)
        project.write("mine.yaml", RECIPE)
    clean.cli(*TRAIN)
    fingerprints = [commit.fingerprint for commit in clean.journal.commits]
    assert len(set(fingerprints)) == 8 and clean.journal.metrics_of(8)["train/token_mult_prob_error"] < 1.001

    hit.write("slow")
    driver = hit.start(*TRAIN)
    hit.wait_for_step(4, driver)
    os.kill(hit.pid_of("trainer"), signal.SIGKILL)
    output = driver.communicate()[0]
    assert driver.returncode == 0 and "Loading the checkpoint" in output, output
    assert [commit.fingerprint for commit in hit.journal.commits] == fingerprints and hit.status()["exact"]
    assert [each["role"] for each in hit.status()["recoveries"]] == ["trainer"] * 2
