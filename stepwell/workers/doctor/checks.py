"""Runs each check that this machine allows, in processes of its own, and says how it went."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from stepwell.configs.secrets import redact
from stepwell.errors import RunFailed
from stepwell.processes.leases import leased

TIME_LIMIT_S = 600
_TAIL_LINES = 25
_SERVICES = ("ray", "prefect", "mlflow")
_OTHERS_SERVICES = ("PREFECT_", "MLFLOW_", "RAY_ADDRESS")
_RECIPE = """
policy: {model_name: ./model, optimizer: {lr: 1.0e-3}, generation: {max_new_tokens: 16}}
grpo: {max_num_steps: 3, num_prompts_per_step: 4, num_generations_per_prompt: 4}
data: {train: ages}
env: {rewards: ["rewards.py:score"], try_rewards: false}
checkpointing: {save_period: 2}
recovery: {max_attempts: 1}
"""
_REWARDS = "def score(completion_ids):\n    return sum(completion_ids) % 11 / 10\n"
_VLLM = ("policy.generation.backend=vllm", "policy.generation.vllm_cfg.gpu_memory_utilization=0.3")


class Check(BaseModel):
    name: str
    state: Literal["passed", "failed", "skipped"]
    detail: str
    seconds: float = 0
    output: list[str] = []
    """The last lines that a failed check printed."""


class Doctor:
    def __init__(self, folder: Path, *, driver_sees_gpus: bool) -> None:
        """`folder` is empty, and is the checks' to fill."""
        self._folder, self._driver_sees_gpus = folder, driver_sees_gpus
        self._devices: dict[str, Any] = {}

    def checks(self) -> Iterator[Check]:
        yield self._check("devices", self._try_devices, ["torch", "transformers"])
        if not self._devices:  # without the model, nothing else can be tried
            return
        for trainer, generator, modules in (
            ("torch", "transformers", []),
            ("torch", "vllm", ["vllm"]),
            ("megatron", "transformers", ["megatron"]),
        ):
            yield self._try_backends(trainer, generator, modules)
        yield from self._runs()

    def _runs(self) -> Iterator[Check]:
        vllm = _VLLM if find_spec("vllm") else ()
        one, two = "cluster.gpus_per_node=1", "cluster.gpus_per_node=2"
        # Before compute capability 9, vLLM has no deterministic kernels.
        exact = f"policy.deterministic={self._devices.get('capability', 0) >= 9}"
        yield self._try_run("run", 0, [one] * bool(self._devices["gpus"]))
        store = ["data_plane.backend=mooncake", "policy.generation.weight_sync=data_plane"]
        yield self._try_run("run on Mooncake", 0, store + [one] * bool(self._devices["gpus"]), "mooncake")
        yield self._try_run("run with offload", 1, [*vllm, one, "policy.generation.colocated.offload=true"])
        yield self._try_run("run on two ranks", 2, [*vllm, two, "policy.parallel.data=2"])
        split = [*vllm, two, "policy.generation.vllm_cfg.tensor_parallel_size=2"] if vllm else [two]
        yield self._try_run("LoRA run on two GPUs", 2, [*split, "policy.lora.enabled=true"])
        megatron = ["policy.backend=megatron", "policy.parallel.tensor=2"]
        yield self._try_run("Megatron run on two ranks", 2, [*split, *megatron], "megatron")
        yield self._try_run("async run over NCCL", 2, [*vllm, two, "grpo.async_grpo.enabled=true", exact])

    def _try_devices(self) -> str:
        self._devices = self._trial("devices")
        if self._driver_sees_gpus and not self._devices["gpus"] and "CUDA_VISIBLE_DEVICES" not in os.environ:
            raise RunFailed(f"{self._devices['detail']}. Install a torch whose CUDA version the driver supports.")
        return str(self._devices["detail"])

    def _try_backends(self, trainer: str, generator: str, modules: Sequence[str]) -> Check:
        name = f"{trainer} trainer, {generator} generator"
        return self._check(name, lambda: str(self._trial("backends", trainer, generator)["detail"]), modules)

    def _try_run(self, name: str, gpus: int, overrides: Sequence[str], *modules: str) -> Check:
        if self._devices["gpus"] < gpus:
            return Check(name=name, state="skipped", detail="needs a GPU" if gpus == 1 else f"needs {gpus} GPUs")
        return self._check(name, lambda: self._train(name.replace(" ", "-"), overrides), [*_SERVICES, *modules])

    def _check(self, name: str, attempt: Callable[[], str], modules: Sequence[str]) -> Check:
        if missing := [module for module in modules if not find_spec(module)]:
            return Check(name=name, state="skipped", detail=f"{missing[0]} is not installed")
        started = time.monotonic()
        try:
            check = Check(name=name, state="passed", detail=attempt())
        except RunFailed as error:
            check = Check(name=name, state="failed", detail=redact(str(error)), output=self._output()[-_TAIL_LINES:])
        return check.model_copy(update={"seconds": round(time.monotonic() - started, 1)})

    def _trial(self, *arguments: str) -> dict[str, Any]:
        self._run(f"{__package__}.trials", str(self._folder), *arguments)
        found: dict[str, Any] = json.loads((self._folder / "result.json").read_text())
        return found

    def _train(self, run: str, overrides: Sequence[str]) -> str:
        (self._folder / "recipe.yaml").write_text(_RECIPE)
        (self._folder / "rewards.py").write_text(_REWARDS)
        self._run("stepwell", "train", "recipe.yaml", "--run-dir", run, *overrides)
        if fallback := next((line for line in self._output() if "through the data plane" in line), None):
            raise RunFailed(fallback)
        from stepwell.records.journal import Journal  # needs libraries that the other checks can do without

        commits = list(Journal(self._folder / run).commits)
        if len({commit.fingerprint for commit in commits}) < 3:
            raise RunFailed("a step left the weights as they were")
        seconds = statistics.median(commit.metrics["timing/train/total_step_time"] for commit in commits)
        return f"{len(commits)} steps with Prefect, Ray and MLflow, {seconds:.2f} s each"

    def _run(self, module: str, *arguments: str) -> None:
        """With services of its own, so that it neither needs the user's nor leaves anything in them."""
        env = {name: value for name, value in os.environ.items() if not name.startswith(_OTHERS_SERVICES)}
        env |= {"STEPWELL_HOME": str(self._folder / "home"), "PREFECT_HOME": str(self._folder / "home" / "prefect")}
        with leased() as lease, (self._folder / "output.log").open("wb") as log:
            try:
                status = subprocess.run(
                    [sys.executable, "-m", module, *arguments],
                    cwd=self._folder,
                    env=env | {lease.marker: "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    timeout=TIME_LIMIT_S,
                ).returncode
            except subprocess.TimeoutExpired:
                raise RunFailed(f"it did not end within {TIME_LIMIT_S} s") from None
            finally:
                lease.end_processes()
        if status:
            errors = [line for line in self._output() if "Error" in line or "RunFailed" in line or "error:" in line]
            raise RunFailed(errors[-1].strip() if errors and status > 0 else f"it ended with status {status}")

    def _output(self) -> list[str]:
        text: str = redact((self._folder / "output.log").read_text(errors="replace"))
        return [line for line in text.splitlines() if line.strip()]
