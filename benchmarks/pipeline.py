"""Held-out accuracy of the shipped pipeline, against each of its stages alone and the base model.

python benchmarks/pipeline.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import machine, report, start, watch

import stepwell
from stepwell.records.no_signal import NO_SIGNAL

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/pipeline"


def accuracy(label: str, model: object) -> float:
    (found,) = report("eval", model, EXAMPLE / "test.yaml")
    low, high = found["accuracy_ci"]
    print(f"{label}: {found['accuracy']:.1%} of {found['prompts']} rows (95%: {low:.1%} to {high:.1%})", flush=True)
    return found["accuracy"]


def grpo_alone(folder: Path, base: str) -> object:
    """Its model. A run in which no step had any signal fails, and has not changed the base model."""
    if not start("train", EXAMPLE / "grpo.yaml", "--run-dir", folder).wait():
        return folder
    (status,) = report("status", folder)
    if not status["message"].startswith(NO_SIGNAL):
        sys.exit(status["message"])
    print(f"GRPO alone: {NO_SIGNAL}")
    return base


def print_rewards(label: str, folder: Path) -> None:
    rewards = [round(line["train/reward"], 2) for line in report("metrics", folder) if "train/reward" in line]
    print(f"{label}, training reward by step: {json.dumps(rewards)}", flush=True)


def main() -> None:
    print(machine())
    began, base = time.monotonic(), stepwell.load_recipe(EXAMPLE / "grpo.yaml").policy.model_name
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["STEPWELL_HOME"] = f"{scratch}/home"
        stages, alone = Path(scratch, "stages"), Path(scratch, "grpo-alone")
        command = [sys.executable, EXAMPLE / "pipeline.py", "--run-dir", stages]
        seconds, gib = watch(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        print(f"The pipeline took {seconds:.0f} s, with a peak of {gib:.1f} GiB")
        print_rewards("GRPO after SFT", stages / "grpo")
        both = accuracy("SFT, then GRPO", stages / "grpo")
        sft = accuracy("SFT alone", stages / "sft")  # the first stage knows nothing of the second
        grpo = accuracy("GRPO alone", grpo_alone(alone, base))
        print_rewards("GRPO alone", alone)
        accuracy("Base model", base)
    print(f"The pipeline leads by {100 * (both - max(sft, grpo)):.1f} points. In all {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
