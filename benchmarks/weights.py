"""What moving the weights costs a quickstart step: the sync to the generator, and a checkpoint.

A checkpoint is written while the steps after it run, so their phases are shown too.

python benchmarks/weights.py [key=value ...]
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from harness import NOISE_REWARD, machine, report, start

STEPS, PERIOD = 13, 3
SETTINGS = (
    f"grpo.max_num_steps={STEPS}",
    f"checkpointing.save_period={PERIOD}",
    "policy.optimizer.lr=1e-7",  # with random rewards, so that all steps do the same work
    NOISE_REWARD,
    "data.validation=null",
)
ROWS = {
    "the first checkpoint": [PERIOD + 1],
    "a later checkpoint": range(2 * PERIOD + 1, STEPS + 1, PERIOD),
    "the step after one": range(PERIOD + 2, STEPS + 1, PERIOD),
    "any other step": range(PERIOD, STEPS + 1, PERIOD),
}
PHASES = ("checkpoint", "sync_weights", "rollout", "train", "total_step_time")


def main(overrides: list[str]) -> None:
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("STEPWELL_HOME", f"{scratch}/home")
        folder = Path(scratch, "run")
        # Not `measure`: reading the processes' memory maps would slow them down.
        if status := start("train", "quickstart", *SETTINGS, *overrides, "--run-dir", folder).wait():
            sys.exit(f"train ended with status {status}")
        metrics = {line["step"]: line for line in report("metrics", folder)}
    print(f"{'median seconds':22}" + "".join(f"{phase:>17}" for phase in PHASES))
    for name, steps in ROWS.items():
        medians = (statistics.median(metrics[n].get(f"timing/train/{phase}", 0) for n in steps) for phase in PHASES)
        print(f"{name:22}" + "".join(f"{median:17.2f}" for median in medians))


if __name__ == "__main__":
    main(sys.argv[1:])
