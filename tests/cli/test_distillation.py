"""Distillation from the command line, on real Ray, with a teacher that has more ranks than the trainer."""

import json
import os
import signal

import pytest

from tests.project import final_state
from tests.tiny import save_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.extended]


def test_a_sharded_teacher_is_planned_shown_and_replaced_whole_when_a_rank_is_killed(project, prefect_server):
    project.use(prefect_server)
    save_tiny_model(project.folder / "teacher", seed=1)
    recipe = "recipe.yaml", "distillation.teacher=teacher", "distillation.parallel.data=2"
    plan = json.loads(project.cli("plan", *recipe, "--gpus", 3, "--gpu-memory", 24, "--json"))
    assert plan["workers"] == {"trainer": 1, "teacher": 2, "generator": 1} and plan["phases"][-1]["name"] == "teacher"
    assert f"Teacher     {project.folder / 'teacher'} (revision " in project.cli("check", *recipe)
    project.cli("train", *recipe, "--run-dir", "unbroken")

    project.write("slow")
    process = project.start("train", *recipe, "--run-dir", project.run_dir)
    project.wait_for_step(1, process)
    hold = project.write("hold")
    os.kill(project.pid_of("teacher"), signal.SIGKILL)
    hold.unlink()
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert [recovery["role"] for recovery in project.status()["recoveries"]] == ["teacher", "teacher"]
    assert (state := final_state(project.run_dir)) == final_state(project.folder / "unbroken")
    assert len({fingerprint for _, fingerprint in state[1]}) == 4
