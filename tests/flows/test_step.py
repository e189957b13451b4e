"""What a run computes, what it passes around, and what Prefect and MLflow are told."""

import json
import pickle
import shutil

import pytest
import torch
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.sorting import TaskRunSort
from prefect.task_engine import SyncTaskRunEngine
from transformers import AutoModelForCausalLM, AutoTokenizer

from stepwell.dataplane.meta import KVBatchMeta
from stepwell.errors import BadInput, RunFailed
from stepwell.flows import loop
from stepwell.flows.claim import claim_folder
from stepwell.records import views
from stepwell.records.tracking import mirror
from stepwell.tasks.run import Run
from tests.inprocess import Fault, Runtime, train
from tests.project import mlflow_of, wait_until
from tests.tiny import save_tiny_model
from tests.workers.training.support import fingerprint_of

pytestmark = pytest.mark.usefixtures("prefect")

ONE = ("grpo.max_num_steps=1", "data.validation=null")


def task_runs(prefect, flow_run_id):
    def all_recorded():
        only = FlowRunFilter(id={"any_": [flow_run_id]})
        runs = prefect.read_task_runs(flow_run_filter=only, sort=TaskRunSort.EXPECTED_START_TIME_ASC)
        have_ended = all(run.state and run.state.is_final() for run in runs)
        return have_ended and "finish" in {run.name for run in runs} and runs

    return wait_until(all_recorded)


def test_a_step_equals_grpo_written_out_with_plain_transformers(project, tiny_model):
    """From the rollouts that `stepwell rollouts` shows to the weights in DIR/model."""
    settings = ("policy.generation.temperature=0.7", "policy.optimizer.eps=1e-3", "grpo.max_num_steps=2")
    train(project.recipe(*settings), project.run_dir)
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, weight_decay=0)
    for step in (1, 2):
        samples = list(views.rollouts(project.journal, step))
        rewards = torch.tensor([sum(sample["completion_ids"]) % 11 / 10 for sample in samples]).view(2, 3)
        advantages = ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)).flatten()
        tokens = sum(len(sample["completion_ids"]) for sample in samples)
        for sample, advantage in zip(samples, advantages, strict=True):
            ids, start = torch.tensor([sample["prompt_ids"] + sample["completion_ids"]]), len(sample["prompt_ids"])
            logprobs = (model(ids).logits[0, start - 1 : -1] / 0.7).log_softmax(-1).gather(1, ids[0, start:, None])
            (-advantage * logprobs.sum() / tokens).backward()
        metrics = project.journal.metrics_of(step)
        assert metrics["train/grad_norm"] == pytest.approx(
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item(), 1e-4
        )
        assert metrics["train/token_mult_prob_error"] == pytest.approx(1, abs=1e-4), "the generator was up to date"
        optimizer.step()
        optimizer.zero_grad()
    trained = AutoModelForCausalLM.from_pretrained(project.journal.model)
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=1e-5, rtol=0)
    assert fingerprint_of(trained.named_parameters()) == project.status()["fingerprint"]
    assert trained.lm_head.weight is trained.model.embed_tokens.weight
    assert AutoTokenizer.from_pretrained(project.journal.model).chat_template


def test_no_per_token_data_reaches_the_driver_and_payloads_do_not_grow_with_reply_length(project, monkeypatch):
    payloads, call = [], SyncTaskRunEngine.call_task_fn

    def recording(engine, transaction):
        result = call(engine, transaction)
        payloads.append(([value for value in engine.parameters.values() if not isinstance(value, Run)], result))
        return result

    monkeypatch.setattr(SyncTaskRunEngine, "call_task_fn", recording)
    sizes = []
    for length in (4, 200):
        payloads.clear()
        settings = (f"policy.generation.max_new_tokens={length}", "loss_fn.reference_policy_kl_penalty=0.1")
        runtime = train(project.recipe(*ONE, *settings, "logger.num_samples=0"), project.folder / str(length))
        batches = [result for *_, result in runtime.calls if isinstance(result, KVBatchMeta)]
        assert all(
            isinstance(tag, str | int | float) for batch in batches for tags in batch.tags.values() for tag in tags
        )
        from_workers = sum(size for _, _, size, _ in runtime.calls)
        sizes.append((sum(batches[0].reply_lengths), len(pickle.dumps(payloads)), from_workers))
    (few_tokens, *small), (many_tokens, *large) = sizes
    assert many_tokens > 10 * few_tokens
    assert large == pytest.approx(small, abs=64)


def test_every_stop_id_ends_a_reply_and_is_trained_on(project, tiny_model):
    model = shutil.copytree(tiny_model, project.folder / "model")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(10, 30)), "top_k": 1}))
    settings = [f"policy.model_name={model}", f"policy.generation.stop_token_ids={list(range(30, 50))}"]
    train(project.recipe(*ONE, *settings, "grpo.num_generations_per_prompt=32"), project.run_dir)
    stops = {*range(10, 50), AutoTokenizer.from_pretrained(model).eos_token_id}
    replies = [(sample["completion_ids"], sample["finish_reason"]) for sample in views.rollouts(project.journal, 1)]
    assert all(not stops & set(ids[:-1]) and (ids[-1] in stops) == (reason == "stop") for ids, reason in replies)
    assert {ids[-1] // 10 for ids, reason in replies if reason == "stop"} >= {1, 2, 3, 4}
    assert len({tuple(ids) for ids, _ in replies}) > 50, "siblings differ, whatever the model's own top_k"


def test_a_reply_ends_at_the_total_sequence_length(project):
    train(
        project.recipe(*ONE, "policy.max_total_sequence_length=60", "policy.generation.max_new_tokens=99"),
        project.run_dir,
    )
    assert max(len(s["prompt_ids"]) + len(s["completion_ids"]) for s in views.rollouts(project.journal, 1)) == 60


def test_a_dataset_smaller_than_a_batch_repeats_its_prompt_as_separate_groups(project):
    project.write_rows("train.jsonl", [{"question": "Only one"}])
    train(project.recipe("grpo.max_num_epochs=1"), project.run_dir)
    samples = list(views.rollouts(project.journal, 1))
    assert project.status()["step"] == 1
    assert [sample["group"] for sample in samples] == [0, 0, 0, 1, 1, 1]
    assert [sum(sample["advantage"] for sample in samples[at : at + 3]) for at in (0, 3)] == pytest.approx(
        [0, 0], abs=1e-9
    )
    assert samples[0]["completion_ids"] != samples[3]["completion_ids"]


@pytest.mark.parametrize(("value", "remedy"), [("0.3", "partial credit"), ("None", "on_none: skip")])
def test_with_no_signal_the_weights_stay_and_the_run_fails_unregistered(project, prefect, monkeypatch, value, remedy):
    project.write("rewards.py", f"def score(completion): return {value}")
    recipe, runtime = (
        project.recipe("grpo.max_num_steps=2", "name=flat", "policy.generation.weight_sync=data_plane"),
        Runtime(()),
    )
    monkeypatch.setenv("STEPWELL_RUNS_DIR", str(project.folder))
    with pytest.raises(RunFailed, match=f"(?s)no step had any signal.*{remedy}"):
        train(recipe, None, runtime=runtime)
    project.journal = runtime.run.journal
    status, (client, run_id) = project.status(), mlflow_of(project.journal)
    assert (status["state"], client.get_run(run_id).info.status) == ("failed", "FAILED")
    assert prefect.read_flow_run(status["prefect"]["flow_run_id"]).state.is_failed()
    assert not client.search_model_versions(f"run_id = '{run_id}'")
    assert any("on_none: skip" in text for text in runtime.warnings) == (value == "None")
    with claim_folder(recipe, None, runtime) as again:
        assert again.journal.folder.name == "flat-2", "mended rewards get a new run"
    first, second = project.journal.commits
    assert first.fingerprint == second.fingerprint
    assert (
        second.metrics["train/loss"],
        second.metrics["train/grad_norm"],
        second.metrics["train/zero_signal_groups"],
    ) == (0, 0, 1)
    assert "train/approx_entropy" not in second.metrics
    assert runtime.count("trainer.publish") == 1


def test_what_rewards_log_is_a_metric_and_no_part_of_the_batch(project):
    code = "def score(completion_ids, log_metric):\n    {}\n    return sum(completion_ids) % 11"
    journals = []
    for name, line in (
        ("silent", "pass"),
        ("logs", "if sum(completion_ids) % 2: log_metric('size', len(completion_ids))"),
    ):
        project.write("rewards.py", code.format(line))
        journals.append(train(project.recipe(*ONE, "env.num_workers=2"), project.folder / name).run.journal)
    silent, logs = journals
    sizes = [len(ids) for sample in views.rollouts(logs, 1) if sum(ids := sample["completion_ids"]) % 2]
    assert logs.metrics_of(1)["train/rewards/score.size"] == pytest.approx(sum(sizes) / len(sizes))
    assert logs.commits[1].batch_digest == silent.commits[1].batch_digest


def test_an_over_long_prompt_is_found_before_step_1(project):
    project.write_rows("train.jsonl", [{"question": "short"}] * 50 + [{"question": "long " * 200}])
    with pytest.raises(BadInput, match=r"train\.jsonl, line 51: the prompt has \d+ tokens.*max_total_sequence_length"):
        train(project.recipe(), project.run_dir)
    assert not project.run_dir.exists()


def test_a_model_with_too_few_learned_positions_is_refused(project):
    model = save_tiny_model(project.folder / "gpt2", "gpt2")
    settings = ["policy.max_total_sequence_length=9000", "policy.generation.max_new_tokens=8000"]
    with pytest.raises(BadInput, match=r"the model has only \d+ positions"):
        train(project.recipe(f"policy.model_name={model}", *settings), project.run_dir)


def test_prefect_shows_a_task_per_step_with_its_phases_and_retries(project, prefect):
    faults = Fault("scorer.score", 1), Fault("trainer.update", 2)
    train(project.recipe("grpo.max_num_steps=2", "data.validation=null"), project.run_dir, *faults)
    runs = task_runs(prefect, project.status()["prefect"]["flow_run_id"])

    def phases_of(name):
        parent = next(run for run in runs if run.name == name)
        children = [run for run in runs if parent.id in [each.id for each in run.task_inputs.get("__parents__", [])]]
        return parent.run_count, [(run.name, run.run_count, run.state_name) for run in children]

    done = [(name, 1, "Completed") for name in ("sync-weights", "rollout", "score", "advantages", "seal", "train")]
    reconcile, refill = ("reconcile", 1, "Completed"), ("refill", 1, "Completed")
    assert phases_of("step-1") == (1, [reconcile, *done[:2], ("score", 2, "Completed"), *done[3:]])
    assert phases_of("step-2") == (2, [*done[:5], ("train", 1, "Failed"), reconcile, refill, done[5]])


def test_only_a_first_retry_after_a_lost_worker_starts_at_once(project, monkeypatch):
    waits, retry = [], SyncTaskRunEngine.handle_retry

    def recording(engine, error):
        if will_retry := retry(engine, error):
            due = engine.state.state_details.scheduled_time
            waits.append(round((due - engine.state.timestamp).total_seconds(), 1) if due else 0)
        (project.folder / "broken").unlink(missing_ok=True)
        return will_retry

    monkeypatch.setattr(SyncTaskRunEngine, "handle_retry", recording)
    faults = [Fault("scorer.score", 1), Fault("trainer.update", 1)]
    faults += [Fault("scorer.score", 2, kind=lambda _: (project.folder / "broken").touch())]
    train(project.recipe("grpo.max_num_steps=2", ONE[1], "recovery.backoff_s=0.2"), project.run_dir, *faults)
    assert all(fault.fired for fault in faults) and waits == [0, 0.4, 0.2]


def test_steps_that_go_to_mlflow_together_each_get_one_point(project, monkeypatch):
    monkeypatch.setattr(mirror, "_STEPS_PER_WRITE", 2)
    train(project.recipe("grpo.max_num_steps=5"), project.run_dir)
    client, run_id = mlflow_of(project.journal)
    for metric, steps in (("train/reward", [1, 2, 3, 4, 5]), ("validation/accuracy", [0, 2, 4, 5])):
        points = sorted((point.step, point.value) for point in client.get_metric_history(run_id, metric))
        assert points == [(step, project.journal.metrics_of(step)[metric]) for step in steps]
    assert [len(client.list_artifacts(run_id, kind)) for kind in ("rollouts", "validation")] == [5, 4]
    assert client.get_run(run_id).data.tags["stepwell.logged_step"] == "5"


def test_a_long_run_groups_its_steps_into_subflows(project, prefect, monkeypatch):
    monkeypatch.setattr(loop, "STEPS_PER_SUBFLOW", 2)
    train(project.recipe("grpo.max_num_steps=5"), project.run_dir)
    parent = FlowRunFilter(parent_flow_run_id={"any_": [project.status()["prefect"]["flow_run_id"]]})
    subflows = {run.name: run.state_name for run in prefect.read_flow_runs(flow_run_filter=parent)}
    assert subflows == dict.fromkeys(["steps 1-2", "steps 3-4", "steps 5-5"], "Completed")


def test_mlflow_gets_params_metrics_samples_and_checkpoints(project):
    train(project.recipe("grpo.max_num_steps=6", "checkpointing.keep_top_k=1", "data.validation=null"), project.run_dir)
    client, run_id = mlflow_of(project.journal)
    run = client.get_run(run_id)
    assert (run.info.status, run.data.params["policy.optimizer.lr"]) == ("FINISHED", "0.01")
    assert project.journal.metrics_of(6).items() <= run.data.metrics.items()
    names = "reward rewards/score loss grad_norm lr kl_penalty approx_entropy probs_ratio clip_fraction gen_kl_error"
    names += " token_mult_prob_error truncation_rate zero_signal_groups mean_gen_tokens_per_sample"
    assert {f"train/{name}" for name in names.split()} <= run.data.metrics.keys()
    assert {f"data_plane/{name}" for name in ("bytes", "keys", "seconds", "peak_bytes")} <= run.data.metrics.keys()
    assert {
        "timing/train/total_step_time",
        "timing/train/rollout",
        "performance/tokens_per_sec",
    } <= run.data.metrics.keys()
    assert len(client.list_artifacts(run_id, "rollouts")) == 6
    assert [each.path for each in client.list_artifacts(run_id, "checkpoints")] == [
        f"checkpoints/step-00000{n}" for n in (4, 6)
    ]
    weights = "checkpoints/step-000006/model.safetensors"
    assert (project.run_dir / weights).samefile(f"{run.info.artifact_uri}/{weights}"), "no second copy"
