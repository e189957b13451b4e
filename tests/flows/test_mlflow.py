"""The registry, traces, and what users type into MLflow's UI."""

import os
import re
import shutil
import sys
import time
import uuid
from pathlib import Path

import httpx
import mlflow
import pytest
import torch
from playwright.sync_api import expect

import stepwell
from stepwell.errors import BadInput
from stepwell.flows.home import tracking_server
from stepwell.flows.launch import launch
from stepwell.flows.services.prefect_server import is_healthy, server_command
from stepwell.processes.supervisor import Service
from stepwell.records import markdown
from stepwell.records.journal import Journal
from stepwell.records.schema import Link
from stepwell.records.tracking.runs import group_run, log_ranking
from tests.inprocess import Fault, Runtime, train
from tests.mlflows import unavailable
from tests.project import free_port, mlflow_of, mlflow_steps, wait_until
from tests.workers.training.starts import save_multimodal
from tests.workers.training.support import fingerprint_of

pytestmark = pytest.mark.usefixtures("prefect")

TWO = "grpo.max_num_steps=2"


@pytest.fixture
def name():
    return f"model-{uuid.uuid4().hex}"


@pytest.fixture
def point_mlflow_at():
    yield lambda journal: mlflow.set_tracking_uri(journal.mlflow_links.last().address)
    mlflow.set_tracking_uri(None)


def test_the_final_model_is_registered_and_loads_through_mlflow(project, name, point_mlflow_at):
    train(project.recipe(TWO, f"name={name}"), project.run_dir)
    train(project.recipe("grpo.max_num_steps=3", f"name={name}"), project.run_dir)
    point_mlflow_at(project.journal)
    for version, step in ((1, 2), (2, 3)):
        pipeline = mlflow.transformers.load_model(f"models:/{name}/{version}")
        assert fingerprint_of(pipeline.model.named_parameters()) == project.journal.commits[step].fingerprint
    (reply,) = mlflow.pyfunc.load_model(f"models:/{name}/2", model_config={"max_new_tokens": 3}).predict(["Hello"])
    assert reply.startswith("Hello")


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_multimodal_start_is_registered_in_bfloat16_and_generates(project, name, point_mlflow_at, family):
    start = save_multimodal(project.folder / "start", family)
    settings = f"policy.model_name={start}", "checkpointing.export_dtype=bfloat16", "data.validation=null"
    train(project.recipe("grpo.max_num_steps=1", f"name={name}", *settings), project.run_dir)
    point_mlflow_at(project.journal)
    pipeline = mlflow.transformers.load_model(f"models:/{name}/1")
    assert pipeline.model.dtype == torch.bfloat16
    assert pipeline("Hello", max_new_tokens=2)[0]["generated_text"].startswith("Hello")


def test_a_run_has_traces_system_metrics_a_picture_and_a_link_to_prefect(project, point_mlflow_at):
    recipe = project.recipe("logger.mlflow.trace_period=3", "logger.num_samples=2", "data.validation=null")

    def has_system_metrics():  # which only a run that is still going gets
        return project.journal.mlflow_links.last() and mlflow_steps(project.journal, "system/disk_usage_percentage")

    hold = Fault("trainer.update", 4, kind=lambda _: wait_until(has_system_metrics))
    train(recipe, project.run_dir, runtime=Runtime([hold], draws=True))
    point_mlflow_at(project.journal)
    client, run_id = mlflow_of(project.journal)
    run = client.get_run(run_id)
    traces = client.search_traces(locations=[run.info.experiment_id], run_id=run_id)
    expected = [(str(step), sample) for step in (1, 3, 4) for sample in project.journal.seals[step].shown]
    assert sorted((t.info.tags["step"], t.info.response_preview) for t in traces) == sorted(
        (n, s.completion) for n, s in expected
    )
    assert all(t.info.request_preview in t.data.spans[0].inputs["messages"][0]["content"] for t in traces)
    assert "system/system_memory_usage_megabytes" in run.data.metrics
    assert Path(run.info.artifact_uri, "overview.png").read_bytes().startswith(b"\x89PNG")
    assert "lr: 0.01" in Path(run.info.artifact_uri, "recipe.yaml").read_text()
    assert run.data.params["data.train_fingerprint"] == project.journal.starts[1].inputs.data["train"].digest
    assert project.status()["prefect"]["flow_run_id"] in run.data.tags["mlflow.note.content"]
    assert "version.torch" in run.data.tags


def test_the_alias_moves_only_to_a_model_that_beats_its_holder(project, name):
    """The reward is the share of tokens below 130, which a few steps teach. With weight -1 they unteach it."""
    project.write("rewards.py", "def score(completion_ids): return sum(i < 130 for i in completion_ids) / 6")
    settings = [
        "logger.mlflow.promote_to=champion",
        "grpo.num_generations_per_prompt=16",
        "grpo.val_num_generations_per_prompt=32",
    ]
    nightly = [*settings, f"policy.model_name=models:/{name}@champion"]

    def night(folder, *overrides, faults=()):
        runtime = train(project.recipe(*overrides), project.folder / folder, *faults)
        client, _ = mlflow_of(runtime.run.journal)
        return runtime, int(client.get_model_version_by_alias(name, "champion").version)

    with pytest.raises(BadInput, match="For a first champion"):
        night("none", *nightly)
    first, champion = night("first", *settings, f"name={name}", "grpo.max_num_steps=1")
    assert champion == 1
    night("overtaken", *nightly, faults=[Fault("journal.commits", 1, "after", victim="driver")])
    worse, champion = night("worse", *nightly, "env.rewards.0.weight=-1")
    assert champion == 1 and "Not promoted: its accuracy" in worse.notes[-1]
    better, champion = night("better", *nightly)
    assert champion == 3 and "Promoted to @champion" in better.notes[-1]
    assert better.run.journal.validations[0].metrics == first.run.journal.validations[1].metrics
    overtaken, champion = night("overtaken", *nightly)
    assert overtaken.run.inputs.model.registered == f"models:/{name}/1", "a resumed run keeps its starting version"
    assert champion == 3 and "did not start from that" in overtaken.notes[-1]


@pytest.mark.slow
def test_mlflow_serves_a_registered_model_from_an_environment_that_it_builds(project, name):
    if not shutil.which("uv"):
        unavailable("needs uv on the PATH")
    train(project.recipe("grpo.max_num_steps=1", f"name={name}"), project.run_dir)
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", f"models:/{name}/1", "--port", str(port)]
    env = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "UV_PYTHON")} | {
        "MLFLOW_TRACKING_URI": project.journal.mlflow_links.last().address,
        "MLFLOW_ENV_ROOT": str(project.folder / "envs"),
        "PATH": f"{Path(sys.executable).resolve().parent}:{os.environ['PATH']}",  # the Python that the model names
        "UV_EXCLUDE_NEWER": "2026-12-25T00:00:00Z",
    }
    with Service("The model", [*command, "--env-manager", "uv"], env, project.folder / "log", grace_s=0) as service:
        wait_until(lambda: service.check() or is_healthy(f"{url}/ping"), timeout_s=800, every_s=0.5)
        response = httpx.post(f"{url}/invocations", json={"inputs": ["Hello"] * 8}, timeout=240)
    assert response.status_code == 200, response.text
    replies = response.json()["predictions"]  # sampled, so that any one of them may end at once
    assert [reply[:5] for reply in replies] == ["Hello"] * 8 and set(replies) != {"Hello"}
    assert next(project.folder.glob("envs/*/lib/*/site-packages/torch"))


@pytest.mark.slow
def test_the_table_of_traces_shows_each_reply_s_step_and_reward(project, page):
    overrides = TWO, "logger.mlflow.trace_period=10", "logger.num_samples=1", "data.validation=null"
    train(recipe := project.recipe(*overrides), project.run_dir)
    launch(lambda: stepwell.train, recipe, project.run_dir, Runtime([]))  # logs the last step's trace again
    url, link = f"http://127.0.0.1:{(port := free_port())}", project.journal.mlflow_links.last()
    command = server_command("mlflow", "127.0.0.1", port)
    with Service("MLflow", command, os.environ, project.folder / "log", grace_s=0) as service:
        service.wait_until(lambda: is_healthy(f"{url}/health"))
        page.set_viewport_size({"width": 1920, "height": 1080})
        page.goto(url + link.page.replace("?", "/traces?"))
        for column in ("step", "reward"):
            expect(page.get_by_role("columnheader").get_by_text(column, exact=True)).to_be_in_viewport()
        rows = page.get_by_role("row").filter(has_text="What is")
        expect(rows).to_have_count(2)
        for step, row in zip((2, 1), rows.all(), strict=True):
            shown = rf"\s{project.journal.seals[step].shown[0].reward:g}\s+{step}\s"
            expect(row).to_contain_text(re.compile(shown), use_inner_text=True)


def test_what_a_user_typed_into_a_run_outlasts_a_resume(project, name):
    settings = [f"logger.mlflow.group={name}"]
    train(project.recipe("grpo.max_num_steps=1", *settings), project.run_dir)
    client, run_id = mlflow_of(project.journal)
    link = client.get_run(run_id).data.tags["mlflow.note.content"]
    client.set_tag(run_id, "mlflow.note.content", f"Too slow \\1.\n{link}\nAsk Ada.")
    client.update_run(run_id, name="my baseline")
    client.set_tag(run_id, "verdict", "keep")
    client.delete_tag(run_id, "mlflow.parentRunId")
    project.journal.prefect_links.append(Link(address="http://127.0.0.1", id="retry", page="/", name="second try"))
    train(project.recipe(TWO, *settings), project.run_dir)
    run = client.get_run(run_id)
    before, link, after = run.data.tags["mlflow.note.content"].splitlines()
    assert (before, after) == ("Too slow \\1.", "Ask Ada.") and project.journal.prefect_links.last().id in link
    assert (run.info.run_name, run.data.tags["verdict"]) == ("my baseline", "keep")
    assert run.data.tags["prefect.flow_run_name"] == "second try" and "mlflow.parentRunId" not in run.data.tags


def test_a_run_takes_its_name_from_prefect_and_a_copy_does_not(project):
    train(recipe := project.recipe("grpo.max_num_steps=1"), project.run_dir)
    project.journal.prefect_links.append(Link(address="http://127.0.0.1", id="typed", page="/", name="lower lr"))
    shutil.copytree(project.run_dir, project.folder / "copy")
    for folder, expected in ((project.run_dir, "lower lr"), (project.folder / "copy", "copy")):
        launch(lambda: stepwell.train, recipe, folder, Runtime([]))
        client, run_id = mlflow_of(Journal(folder))
        assert client.get_run(run_id).info.run_name == expected


def test_a_new_ranking_replaces_only_the_old_ranking(name):
    client = (server := tracking_server()).connect()
    short, long = (markdown.table(["rank", "settings"], [[n, "lr=1"] for n in range(rows)]) for rows in (1, 999))
    log_ranking(server, "stepwell", name, short)
    run_id = group_run(client, server.experiment_id(client, "stepwell"), name).info.run_id
    assert client.get_run(run_id).data.tags["mlflow.note.content"] == short
    client.set_tag(run_id, "mlflow.note.content", f"Mine.\n\n{short}\n\nMine too.")
    log_ranking(server, "stepwell", name, long)
    before, table, after = client.get_run(run_id).data.tags["mlflow.note.content"].split("\n\n")
    assert (before, after) == ("Mine.", "Mine too.") and long.startswith(f"{table}\n") and len(table) > len(short)


def test_a_run_at_its_time_limit_shows_as_stopped(project):
    recipe = project.recipe("checkpointing.checkpoint_must_save_by=00:00:01:00")
    train(recipe, project.run_dir, began=time.monotonic() - 60)
    client, run_id = mlflow_of(project.journal)
    run = client.get_run(run_id)
    assert (run.info.status, run.data.tags["stepwell.state"]) == ("KILLED", "stopped: it reached its time limit")
