"""Reads and checks what a recipe names: the model, the data and the reward functions."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepwell.configs.recipe import Recipe
from stepwell.environments.datasets import copy_datasets
from stepwell.environments.functions import locate_reward
from stepwell.errors import BadInput, RunFailed
from stepwell.flows.home import home, tracking_server
from stepwell.records.files import file_digest
from stepwell.records.schema import Inputs, ModelInfo
from stepwell.records.tracking.registry import fetch_model
from stepwell.tasks.observer import Observer
from stepwell.workers.model_source import resolve_model
from stepwell.workers.user_code import locate_extension, named_code


@dataclass(frozen=True)
class Staged:
    recipe: Recipe
    inputs: Inputs
    data: Path
    """A temporary copy of the rows."""

    def preflight(self, *, try_rewards: bool = False) -> dict[str, Any]:
        """The checks that need the tokenizer or the user's code, in a process of their own."""
        request = {
            "recipe": self.recipe.model_dump(mode="json"),
            "inputs": self.inputs.model_dump(mode="json"),
        }
        command = [sys.executable, "-P", "-m", "stepwell.workers.preflight"]
        limit_s = self.recipe.recovery.deadlines.startup
        try:
            text = json.dumps(request | {"data": str(self.data), "try_rewards": try_rewards})
            done = subprocess.run(command, input=text, capture_output=True, errors="replace", timeout=limit_s)
        except subprocess.TimeoutExpired:
            raise RunFailed(
                f"checking the inputs took longer than recovery.deadlines.startup ({limit_s:g} s)"
            ) from None
        if done.returncode or not done.stdout:
            raise RunFailed(f"checking the inputs ended with status {done.returncode}:\n{done.stderr[-2000:]}")
        report: dict[str, Any] = json.loads(done.stdout)
        if "error" in report:
            raise BadInput(report["error"])
        return report


def find_model(recipe: Recipe, pinned: ModelInfo | None = None) -> ModelInfo:
    return resolve_model(recipe.policy, pinned, lambda uri: fetch_model(tracking_server(), uri, home("models")))


@contextmanager
def stage_inputs(recipe: Recipe, observer: Observer, pinned: ModelInfo | None = None) -> Iterator[Staged]:
    """The quick checks, the cheapest first."""
    for reward in (reward for env in recipe.envs.values() for reward in env.rewards):
        locate_reward(reward.function)
    if recipe.policy.worker_extension_cls:
        locate_extension(recipe.policy.worker_extension_cls)
    sources = [Path(spec.rpartition(":")[0]) for spec in named_code(recipe)]
    reward_code = {file.name: file_digest(file) for file in sources if file.suffix == ".py" and file.is_file()}
    with tempfile.TemporaryDirectory(prefix="stepwell-data-") as folder:
        observer.stage("Reading the data")
        try:
            data = copy_datasets(recipe.data, Path(folder))
        except OSError as error:
            raise RunFailed(f"can't copy the data to {folder}: {error.strerror}. Free space, or set TMPDIR.") from None
        observer.stage(f"Fetching {recipe.policy.model_name}")
        has_goal = recipe.grpo.stop_at_validation_threshold is not None
        if (recipe.logger.mlflow.promote_to or has_goal) and "validation" not in data:
            key = "grpo.stop_at_validation_threshold" if has_goal else "logger.mlflow.promote_to"
            raise BadInput(f"{key} needs validation rows. Name them with data.validation=FILE.")
        inputs = Inputs(model=find_model(recipe, pinned), data=data, reward_code=reward_code)
        yield Staged(recipe, inputs, Path(folder))
