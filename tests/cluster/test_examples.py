"""What the Slurm script and the RayJob's script do after each ending, with stand-ins for the commands they call."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml

from stepwell.configs.loader import load_recipe

EXAMPLES = Path(__file__).parents[2] / "examples/cluster"
CONFIG_MAP, RAY_JOB = yaml.safe_load_all((EXAMPLES / "kuberay.yaml").read_text())

# `stepwell train` runs the next line of the file `plan`, which may use these functions.
EVENTS = """
reach() { echo "{\\"state\\": \\"${2:-failed}\\", \\"step\\": $1}" >status; }
job() { echo "$1|${2:-None}|${3:-N/A}|${4:-NONE}|" >job; }
hang() { exec /bin/sleep 60; }
sigterm() { kill $PPID; hang; }
kill_ray() { until [[ -s $1.pid ]]; do /bin/sleep 0.01; done; kill -9 "$(<"$1".pid)"; hang; }
"""
STAND_INS = {
    "stepwell": f"""{EVENTS}
        [[ $1 == status ]] && rm -f ./*.pid && exec cat status
        echo "$*" >>trains
        line=$(sed -n "$(wc -l <trains)p" plan)
        eval "${{line:-exit 99}}"
    """,
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "ray": """
        case $1 in
          start) [[ -e broken ]] && exit 1
                 [[ $2 == --head ]] && node=head || node=worker
                 echo "$RAY_AUTH_TOKEN" >>$node.tokens; echo $$ >$node.pid; exec /bin/sleep 60 ;;
          health-check) [[ ! -e broken && ! -e deaf && -s head.pid ]] || { rm -f deaf; exit 1; } ;;
          job) echo "${@: -1}" >>stops ;;
        esac
    """,
    "squeue": "cat job",
    "scontrol": 'echo "$*" >>requeues',
    "sleep": "[[ $1 == 10 ]] && echo >>lock-waits && sed -i s/running/failed/ status; exec /bin/sleep 0.01",
    "python": f'exec {shlex.quote(sys.executable)} -S "$@"',
}


class Job:
    def __init__(self, folder):
        self.folder = folder
        (folder / "bin").mkdir()
        for name, text in STAND_INS.items():
            (folder / "bin" / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
            (folder / "bin" / name).chmod(0o755)

    def plan(self, *attempts):
        (self.folder / "plan").write_text("\n".join(attempts) + "\n")

    def lines(self, name):
        return (self.folder / name).read_text().splitlines() if (self.folder / name).exists() else []

    def run(self, *words, **env):
        env = os.environ | env | {"PATH": f"{self.folder / 'bin'}:{os.environ['PATH']}"}
        # The pipes stay open, and this times out, if the script leaves a process behind.
        return subprocess.run(["bash", *words], cwd=self.folder, env=env, capture_output=True, timeout=50).returncode

    def on_slurm(self, *overrides, ends_at="NONE", restarts=0, nodes=2):
        (self.folder / "job").write_text(f"RUNNING|None|N/A|{ends_at}|\n")
        slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": str(nodes), "SLURMD_NODENAME": "a"}
        slurm |= {"SLURM_RESTART_COUNT": str(restarts)} if restarts else {}
        return self.run(EXAMPLES / "slurm.sh", "quickstart", "run", *overrides, **slurm)

    def on_kuberay(self):
        (self.folder / "train.sh").write_text(CONFIG_MAP["data"]["train.sh"])
        return self.run("train.sh", "quickstart", "run", *shlex.split(RAY_JOB["spec"]["entrypoint"])[4:])

    def recipe(self):
        """As the last attempt's command line gives it."""
        _, name, _, _, *overrides = self.lines("trains")[-1].split()
        return load_recipe(name, overrides)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


DONE = "reach 9 completed"


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param("job COMPLETING None 1800000000; sigterm", id="preempted"),
        pytest.param("job RUNNING None 1800000000; kill_ray head", id="preempted with a grace time"),
        pytest.param("reach 3 stopped", id="saved before the time limit"),
        pytest.param("reach 3; job COMPLETING TimeLimit; sigterm", id="killed at the time limit"),
        pytest.param("sigterm", id="the node shuts down"),
    ],
)
def test_slurm_requeues_an_interrupted_job_which_then_completes(job, ending):
    job.plan(ending, DONE)
    job.on_slurm()
    assert job.lines("requeues") == ["requeue 7"] and len(job.lines("trains")) == 1
    assert job.on_slurm(restarts=1) == 0
    assert len(job.lines("requeues")) == 1 and not list(job.folder.glob("*.failures"))


@pytest.mark.parametrize(
    ("attempts", "status"),
    [
        pytest.param(["job COMPLETING; sigterm"], 1, id="scancel"),
        pytest.param(["job COMPLETING; kill_ray worker"], 1, id="scancel reaches Ray first"),
        pytest.param(["reach 3 stopped; job COMPLETING"], 1, id="scancel as the run saves"),
        pytest.param(["exit 2"], 2, id="bad input"),
        pytest.param([f"{DONE}; exit 2"], 2, id="the folder holds another, complete run"),
        pytest.param(["reach 3 stopped; exit 130"], 130, id="cancelled in the UI"),
        pytest.param(["reach 3; exit 1", "exit 1", "exit 1"], 1, id="a step always fails"),
    ],
)
def test_slurm_stops_when_asked_to_or_when_retries_cannot_help(job, attempts, status):
    job.plan(*attempts)
    assert job.on_slurm() == status
    assert len(job.lines("trains")) == len(attempts) and job.lines("requeues") == []


def test_slurm_lets_the_driver_record_its_end_before_the_script_exits(job):
    record = 'trap "/bin/sleep 0.3; kill -0 $PPID && reach 3 stopped; exit 143" TERM'
    job.plan(f"{record}; job COMPLETING; kill $PPID; while :; do /bin/sleep 0.01; done")
    job.on_slurm()
    assert job.lines("status") == ['{"state": "stopped", "step": 3}']


def test_slurm_starts_a_new_ray_in_place_for_as_long_as_the_run_advances(job):
    faults = ["kill_ray head", "kill_ray worker", "kill -9 $$", "touch deaf; exit 2", "exit 1"]
    job.plan(*(f"reach {step}; {fault}" for step, fault in enumerate(faults)), DONE)
    assert job.on_slurm() == 0
    assert len(job.lines("trains")) == 6 and job.lines("requeues") == []
    assert len(set(job.lines("head.tokens"))) == 6 and set(job.lines("worker.tokens")) <= set(job.lines("head.tokens"))


def test_slurm_tries_other_nodes_once_for_a_ray_that_does_not_start(job):
    (job.folder / "broken").touch()
    job.on_slurm()
    assert len(job.lines("requeues")) == 1
    assert job.on_slurm(restarts=1) == 1
    assert len(job.lines("requeues")) == 1 and job.lines("trains") == []


def test_slurm_gives_up_on_a_step_that_outlasts_the_time_limit(job):
    job.plan(*["job COMPLETING TimeLimit; sigterm"] * 3)
    assert [job.on_slurm(restarts=count) for count in range(3)] == [0, 0, 1]
    assert len(job.lines("requeues")) == 2


def test_slurm_passes_a_valid_recipe_with_the_time_that_is_left(job):
    job.plan(DONE)
    assert job.on_slurm("policy.generation.replicas=2", ends_at=int(time.time()) + 4 * 3600, nodes=1) == 0
    recipe = job.recipe()
    assert recipe.checkpointing.time_limit_s == pytest.approx(3.75 * 3600, abs=60)
    assert (recipe.policy.parallel.data, recipe.policy.generation.replicas) == (8, 2)
    assert job.lines("worker.tokens") == []


@pytest.mark.parametrize("start", [lambda job: job.on_slurm(restarts=1), Job.on_kuberay], ids=["slurm", "kuberay"])
def test_a_restart_waits_for_the_lock_of_the_dead_driver(job, start):
    (job.folder / "status").write_text('{"state": "running", "step": 3}\n')
    job.plan(f"grep -q running status && exit 2; {DONE}")
    assert start(job) == 0 and len(job.lines("lock-waits")) == 1


def test_kuberay_retries_for_as_long_as_the_run_advances(job):
    job.plan(*(f"reach {step}; exit 1" for step in (1, 1, 2, 2)), DONE)
    assert [job.on_kuberay() for _ in range(5)] == [1, 1, 1, 1, 0]
    assert job.lines("stops") == [] and not list(job.folder.glob("*.failures"))
    workers = RAY_JOB["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]
    assert job.recipe().cluster.num_nodes == workers["replicas"]


@pytest.mark.parametrize("attempts", [["exit 2"], ["exit 130"], ["reach 3; exit 1", "exit 1", "exit 1"]])
def test_kuberay_stops_its_own_job_when_retries_cannot_help(job, attempts):
    job.plan(*attempts)
    for _ in attempts:
        assert job.lines("stops") == [] and job.on_kuberay() == 1
    assert job.lines("stops") == [RAY_JOB["spec"]["jobId"]]
