"""Groups of ranks on real Ray: on this machine, on nodes with fake GPUs, and across network namespaces."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from stepwell.processes.supervisor import Service
from tests.network import RAY, Lan
from tests.optional import require
from tests.project import Project, final_state, mlflow_steps, wait_until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
WORKER = """
import stepwell
from lab.weights import SCALE


class Doubled(stepwell.TrainerWorker):
    def loss(self, inputs):
        return SCALE * super().loss(inputs)
"""
SETTINGS = (
    "policy.parallel.tensor=2",
    "policy.lora.enabled=true",
    "loss_fn.reference_policy_kl_penalty=0.1",
    "policy.worker_extension_cls=lab.worker.Doubled",
    "grpo.max_num_steps=8",
    "grpo.num_prompts_per_step=3",
)


def with_extension(folder, model):
    (folder / "project/lab").mkdir(parents=True)
    project = Project(folder / "project", model, run_dir=folder / "run")
    for name, text in (("__init__", ""), ("weights", "SCALE = 2"), ("worker", WORKER)):
        project.write(f"lab/{name}.py", text)
    return project


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model, prefect_server):
    project = with_extension(tmp_path_factory.mktemp("unbroken"), tiny_model)
    project.use(prefect_server)
    project.cli("train", "recipe.yaml", "--run-dir", project.run_dir, *SETTINGS)
    assert len({commit.fingerprint for commit in project.journal.commits}) == 8
    return project


class TwoNodes:
    """A run whose second node, and the spare one, can't see the user's folder."""

    def __init__(self, lan, project, *settings):
        self.project, self.head, self.second = project, lan.add_host(), lan.add_host(project.folder)
        self.head_node = lan.start_ray(self.head)
        self.second_node = lan.start_ray(self.second, self.head)
        project.env, project.prefix = RAY, self.head.enter(project.folder)
        settings += (f"cluster.address={self.head.address}:6379", "recovery.deadlines.placement=200")
        self.driver = project.start("train", "recipe.yaml", "--run-dir", project.run_dir, *SETTINGS, *settings)
        lan.callback(self.driver.kill)
        project.wait_for_step(1, self.driver)

    def workers(self, role):
        found = [worker for worker in self.project.status()["workers"] if worker["role"] == role]
        assert {worker["node"].partition("/")[0] for worker in found} == {self.head.address, self.second.address}
        return [psutil.Process(worker["pid"]) for worker in found]

    def kill(self, process):
        before = len(self.project.status()["recoveries"])
        process.kill()
        wait_until(lambda: len(self.project.status()["recoveries"]) > before or self.driver.poll() is not None)
        self.project.wait_for_step(self.project.journal.commits.last_number() + 1, self.driver)

    def causes_after_ending_as(self, unbroken, role):
        output = self.driver.communicate()[0]
        assert self.driver.returncode == 0, output
        assert final_state(self.project.run_dir) == final_state(unbroken.run_dir)
        assert mlflow_steps(self.project.journal) == list(range(1, 9)) and self.project.status()["exact"]
        return [each["cause"] for each in self.project.status()["recoveries"] if each["role"] == role]


@pytest.mark.extended
def test_a_run_on_two_nodes_outlasts_a_killed_rank_and_a_lost_node(tmp_path, tiny_model, unbroken):
    with Lan() as lan:
        run = TwoNodes(lan, with_extension(tmp_path, tiny_model))
        run.kill(run.workers("trainer")[1])
        run.second_node.__exit__()
        lan.start_ray(lan.add_host(run.project.folder), run.head)
        causes = run.causes_after_ending_as(unbroken, "trainer")
    assert len(causes) == 4 and "with its group" in causes[0] and "died" in causes[1], causes


@pytest.mark.extended
def test_a_run_joins_its_cluster_again_once_that_was_started_anew(tmp_path, tiny_model, unbroken):
    with Lan() as lan:
        run = TwoNodes(lan, with_extension(tmp_path, tiny_model))
        assert all("fork_server" in " ".join(each.parent().cmdline()) for each in run.workers("trainer"))
        run.second_node.__exit__()
        run.head_node.__exit__()
        lan.start_ray(run.head)
        lan.start_ray(run.second, run.head)
        assert len(run.causes_after_ending_as(unbroken, "ray")) == 1


@pytest.mark.extended
def test_mooncake_across_two_nodes_outlasts_its_master_and_a_segment_s_owner(tmp_path, tiny_model, unbroken):
    require("mooncake.store")
    with Lan() as lan:
        run = TwoNodes(lan, with_extension(tmp_path, tiny_model), "data_plane.backend=mooncake")
        run.kill(next(p for p in run.workers("store")[0].children(True) if p.name() == "mooncake_master"))
        run.kill(run.workers("store")[1])
        causes = run.causes_after_ending_as(unbroken, "store")
    assert len(causes) == 4 and "lost Mooncake's master" in causes[0] and "died" in causes[3], causes


def test_ranks_land_in_order_of_node_and_gpu_and_too_large_a_request_is_named(tmp_path):
    with Lan() as lan:
        script = [
            *lan.add_host().enter(tmp_path),
            sys.executable,
            str(Path(__file__).with_name("fake_gpus.py")),
            str(tmp_path),
        ]
        env = os.environ | {"RAY_AUTH_MODE": "disabled", "RAY_TMPDIR": str(lan.folder), "PYTHONUNBUFFERED": "1"}
        env |= {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "PATH": f"{tmp_path}:{env['PATH']}"}
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 0, GPU-aa11, 24576\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        with Service("The script", script, env, log := tmp_path / "log", grace_s=0) as service:
            service.wait_until(lambda: '"places"' in log.read_text())
    report = json.loads(next(line for line in log.read_text().splitlines() if '"places"' in line))
    nodes, gpus = zip(*report["places"], strict=True)
    assert [list(dict.fromkeys(nodes)).index(node) for node in nodes] == [rank // 3 for rank in range(5)]
    assert all(len(set(own)) == len(own) and list(own) == sorted(own) for own in (gpus[:3], gpus[3:]))
    assert "asks for 2 nodes with 4 GPUs, for 8 trainers" in report["refusal"]
    assert "has 2 nodes with 3 GPUs" in report["refusal"]
    assert (report["node_gpus"], report["gpu_bytes"]) == ([3, 3], [24 * 2**30] * 2)


@pytest.mark.extended
def test_the_research_template_calls_its_method_and_trains_with_its_loss(tiny_model):
    command = [sys.executable, ROOT / "examples/research/one_update.py", tiny_model]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shards, each, _, odds = (line.partition(": ")[2] for line in done.stdout.splitlines())
    assert json.loads(shards) == [13_456, 13_456], "half of the tiny model on each rank"
    assert json.loads(each) == [6144, 3072]
    before, after = map(float, odds.split())
    assert after > before
