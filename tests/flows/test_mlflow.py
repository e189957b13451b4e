"""The registry, traces, and a remote server that goes down."""

import os
import sys
import uuid
from pathlib import Path

import mlflow
import pytest

from stepwell.errors import BadInput
from stepwell.flows.launch import launch
from stepwell.flows.services.prefect_server import answers
from stepwell.records.team import Team
from stepwell.workers.keeper import Service
from stepwell.workers.tensors import fingerprint
from tests.inprocess import Fault, Runtime, train
from tests.project import free_port, mlflow_of, mlflow_steps, wait_until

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
        assert fingerprint(pipeline.model.named_parameters(), Team()) == project.journal.commits[step].fingerprint
    (reply,) = mlflow.pyfunc.load_model(f"models:/{name}/2", model_config={"max_new_tokens": 3}).predict(["Hello"])
    assert reply.startswith("Hello")


def test_a_run_has_traces_system_metrics_a_picture_and_a_link_to_prefect(project, point_mlflow_at):
    recipe = project.recipe("logger.mlflow.trace_period=3", "logger.num_samples=2", "data.validation=null")
    train(recipe, project.run_dir, runtime=Runtime([], draws=True))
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


class RemoteServer:
    """MLflow's own `mlflow server`, which keeps artifacts behind HTTP."""

    def __init__(self, folder):
        self.port = free_port()
        self.folder, self.url = folder, f"http://127.0.0.1:{self.port}"

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", "--port", str(self.port), "--workers", "1"]
        command += [
            "--backend-store-uri",
            f"sqlite:///{self.folder}/db",
            "--artifacts-destination",
            f"{self.folder}/files",
        ]
        env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.service = Service("MLflow", command, env, self.folder / "log", grace_s=0)
        self.service.wait_until(lambda: answers(f"{self.url}/health"))

    def kill(self, *_):
        self.service.__exit__()


@pytest.mark.slow
@pytest.mark.extended
def test_a_remote_server_that_goes_down_only_warns_and_is_caught_up(
    project, tmp_path_factory, monkeypatch, request, name
):
    server = RemoteServer(tmp_path_factory.mktemp("mlflow"))
    server.start()
    request.addfinalizer(server.kill)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url.replace("://", "://me:hunter2@"))

    def kill_once_it_has_a_step(_):
        wait_until(lambda: project.journal.mlflow_links.last() and mlflow_steps(project.journal))
        server.kill()

    recipe, fault = (
        project.recipe(f"name={name}", "logger.mlflow.trace_period=10"),
        Fault("trainer.update", 2, kind=kill_once_it_has_a_step),
    )
    runtime = train(recipe, project.run_dir, fault)
    assert fault.fired and project.status()["state"] == "completed"
    assert "Training goes on" in runtime.warnings[0] and "stepwell resume" in runtime.warnings[-1]
    assert "hunter2" not in str(runtime.warnings) + str(project.status())

    server.start()
    for _ in range(2):
        launch(recipe, project.run_dir, Runtime([]))
    client, run_id = mlflow_of(project.journal)
    assert mlflow_steps(project.journal) == [1, 2, 3, 4]
    assert mlflow_steps(project.journal, "validation/accuracy") == [0, 2, 4]
    assert (
        len(client.search_traces(locations=[client.get_run(run_id).info.experiment_id], run_id=run_id)) == 2 * 4 + 3 * 2
    )
    assert len(client.search_model_versions(f"name = '{name}'")) == 1
    weights = "checkpoints/step-000004/model.safetensors"
    assert next(server.folder.rglob(weights)).read_bytes() == (project.run_dir / weights).read_bytes()

    onward = train(project.recipe(f"policy.model_name=models:/{name}/1", TWO), project.folder / "onward")
    assert onward.run.journal.validations[0].metrics == project.journal.validations[4].metrics
