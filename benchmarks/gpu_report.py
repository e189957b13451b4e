"""For a machine with a GPU: runs the `gpu` tests and a few short runs, and prints a report.

uv run --all-extras python benchmarks/gpu_report.py [key=value ...]
"""

import os
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
from harness import NOISE_REWARD, machine, report, start

SETTINGS = ("grpo.max_num_steps=6", "grpo.num_prompts_per_step=16", "policy.generation.max_new_tokens=128")
VLLM = "policy.generation.backend=vllm"
RUNS = {
    "transformers": (1, []),
    "vLLM, taking turns": (1, [VLLM, "policy.generation.colocated.enabled=true"]),
    "vLLM, async, broadcast": (2, [VLLM, "grpo.async_grpo.enabled=true", "policy.generation.weight_sync=collective"]),
    "vLLM, two ranks": (2, [VLLM, "policy.parallel.data=2"]),
}
FIGURES = {
    "s a step": "timing/train/total_step_time",
    "tokens/s": "performance/tokens_per_sec",
    "token_mult_prob_error": "train/token_mult_prob_error",
}


def main(overrides: list[str]) -> None:
    if not (gpus := torch.cuda.device_count()):
        sys.exit("torch sees no CUDA device, so there is nothing to report.")
    tests = subprocess.run([sys.executable, "-m", "pytest", "-m", "gpu", "-q"], cwd=Path(__file__).parents[1])
    lines = {"gpu tests": "FAILED" if tests.returncode else "passed"}
    scratch = Path(tempfile.mkdtemp(prefix="stepwell-gpu-report-"))
    os.environ.setdefault("STEPWELL_HOME", f"{scratch}/home")
    for number, (name, (needed, settings)) in enumerate(RUNS.items()):
        folder, settings = scratch / str(number), [*SETTINGS, NOISE_REWARD, "data.validation=null", *settings]
        if gpus < needed:
            lines[name] = f"skipped: needs {needed} GPUs"
        elif start("train", "quickstart", *settings, *overrides, "--run-dir", folder).wait():
            lines[name] = f"FAILED: see {folder}/logs"
        else:
            steps = report("metrics", folder)[1:]
            medians = {label: statistics.median(step[key] for step in steps) for label, key in FIGURES.items()}
            lines[name] = ", ".join(f"{value:.5g} {label}" for label, value in medians.items())
    print(f"\n{gpus} x {torch.cuda.get_device_name()}; {machine()}")
    print(", ".join(f"{name} {version(name)}" for name in ("stepwell", "torch", "transformers", "vllm")))
    print("\n".join(f"{name:<26}{text}" for name, text in lines.items()), f"\nThe runs are in {scratch}")
    sys.exit(any("FAILED" in text for text in lines.values()))


if __name__ == "__main__":
    main(sys.argv[1:])
