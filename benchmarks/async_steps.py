"""Async against sync steps, with one core each for trainer and generator, and phases of about equal length.

python benchmarks/async_steps.py [key=value ...]
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from harness import NOISE_REWARD, machine, measure, report

STEPS = 10
SETTINGS = (
    "cluster.threads_per_worker=1",
    f"grpo.max_num_steps={STEPS}",
    "grpo.num_prompts_per_step=2",
    "grpo.num_generations_per_prompt=4",
    "policy.generation.max_new_tokens=24",
    "policy.optimizer.lr=1e-7",
    "data.validation=null",
    "checkpointing.save_period=99",
)


def main(overrides: list[str]) -> None:
    print(machine())
    medians = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("STEPWELL_HOME", f"{scratch}/home")
        for mode in ("false", "true"):
            folder, settings = Path(scratch, mode), [*SETTINGS, NOISE_REWARD, *overrides]
            measure("train", "quickstart", *settings, f"grpo.async_grpo.enabled={mode}", "--run-dir", folder)
            lines = report("metrics", folder)[2:-1]  # the first step collects two batches, and the last none
            phases = ("total_step_time", "rollout", "train")
            medians[mode] = [statistics.median(line[f"timing/train/{name}"] for line in lines) for name in phases]
    (sync, rollout, train), (overlapped, *_) = medians.values()
    print(f"sync {sync:.2f} s a step (rollout {rollout:.2f}, train {train:.2f}); async {overlapped:.2f} s: ", end="")
    print(f"{sync / overlapped:.2f} times as fast")


if __name__ == "__main__":
    main(sys.argv[1:])
