"""A user's folder: a recipe, data and a reward file, for a tiny model."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from stepwell.configs.loader import load_recipe
from stepwell.flows.services.prefect_server import reserved_port
from stepwell.records import views
from stepwell.records.checkpoints import Checkpoints
from stepwell.records.journal import Journal

RECIPE = """\
policy:
  model_name: {model}
  optimizer: {{lr: 1e-2}}
  generation: {{max_new_tokens: 6}}
grpo: {{max_num_steps: 4, num_prompts_per_step: 2, num_generations_per_prompt: 3, val_period: 2, max_val_samples: 2}}
data: {{train: train.jsonl, validation: train.jsonl}}
env: {{rewards: ["rewards.py:score"], timeout_s: 900}}
checkpointing: {{save_period: 2}}
recovery: {{backoff_s: 0}}
logger: {{mlflow: {{trace_period: 0}}}}
"""

REWARDS = """\
import time
from pathlib import Path

HERE = Path(__file__).parent


def score(completion_ids):
    while (HERE / "hold").exists():
        time.sleep(0.05)
    if (HERE / "slow").exists():
        time.sleep(0.08)
    if (HERE / "broken").exists():
        raise ZeroDivisionError("the grader is broken")
    return sum(completion_ids) % 11 / 10
"""


class Project:
    def __init__(self, folder, model, run_dir=None):
        self.folder = folder
        self.run_dir = run_dir or folder / "run"
        self.journal = Journal(self.run_dir)
        self.env, self.prefix = {}, []
        self.write("recipe.yaml", RECIPE.format(model=model))
        self.write("rewards.py", REWARDS)
        # Five rows, two to a step: the third step crosses an epoch's edge.
        self.write_rows("train.jsonl", [{"question": f"What is {i} + {i}?", "answer": 2 * i} for i in range(5)])

    def write(self, name, text=""):
        (self.folder / name).write_text(text)
        return self.folder / name

    def write_rows(self, name, rows):
        return self.write(name, "".join(json.dumps(row) + "\n" for row in rows))

    def recipe(self, *overrides):
        return load_recipe(self.folder / "recipe.yaml", overrides)

    def status(self):
        return views.status(self.journal)

    def use(self, prefect_server):
        self.env |= {"PREFECT_API_URL": prefect_server.url, "PREFECT_API_AUTH_STRING": prefect_server.auth}

    def start(self, *words):
        """`stepwell ...` in a process of its own, with both outputs in one pipe."""
        command = [*self.prefix, sys.executable, "-m", "stepwell", *map(str, words)]
        env = os.environ | self.env
        return subprocess.Popen(
            command, cwd=self.folder, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )

    def cli(self, *words, expect=0):
        process = self.start(*words)
        output = process.communicate()[0]
        assert process.returncode == expect, f"status {process.returncode} after:\n{output}"
        return output

    def wait_for_step(self, step, process=None):
        def is_there():
            assert process is None or process.poll() is None, process.communicate()[0]
            return self.journal.commits.last_number() >= step

        wait_until(is_there)

    def pid_of(self, role):
        return next(worker["pid"] for worker in self.status()["workers"] if worker["role"] == role)


_RESERVED = ExitStack()


def free_port():
    """It stays reserved, so that a test running beside this one isn't given it too."""
    return _RESERVED.enter_context(reserved_port())


def wait_until(condition, timeout_s=240, every_s=0.05):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(every_s)
    return result


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def still_running(processes):
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


def final_state(run_dir):
    """The bytes of the final weights and optimizer state, and every step's batch and fingerprint."""
    journal = Journal(run_dir)
    checkpoint = Checkpoints(run_dir).folder(journal.commits.last_number())
    files = [*sorted(checkpoint.rglob("*.safetensors")), journal.model / "model.safetensors"]
    assert len(files) > 1
    return [file.read_bytes() for file in files], [(c.batch_digest, c.fingerprint) for c in journal.commits]


def snapshot(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*")}


def mlflow_of(journal):
    from mlflow import MlflowClient

    link = journal.mlflow_links.last()
    return MlflowClient(link.address, link.address), link.id


def mlflow_steps(journal, metric="train/reward"):
    client, run_id = mlflow_of(journal)
    return sorted(point.step for point in client.get_metric_history(run_id, metric))
