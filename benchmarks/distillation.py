"""The shipped `distill` recipe: the curve of the student's KL from its teacher on held-out prompts.

python benchmarks/distillation.py [KEY=VALUE ...]
"""

import os
import sys
import tempfile
from pathlib import Path

from harness import machine, measure, report


def main(overrides: list[str]) -> None:
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("STEPWELL_HOME", f"{scratch}/home")
        seconds, gib = measure("train", "distill", *overrides, "--run-dir", Path(scratch, "run"))
        lines = report("metrics", Path(scratch, "run"))
    print("step  held-out teacher KL  reply tokens")
    for line in lines:
        if "validation/teacher_kl" in line:
            print(f"{line['step']:4}  {line['validation/teacher_kl']:19.3f}  {line['validation/avg_length']:12.1f}")
    print("On each step's batch:", *(f"{line['train/teacher_kl']:.2f}" for line in lines if "train/teacher_kl" in line))
    teaching, total = (
        sum(line.get(f"timing/train/{name}", 0) for line in lines) for name in ("teacher_logprobs", "total_step_time")
    )
    print(f"{seconds:.0f} s, peak {gib:.1f} GiB; scoring the batches took {teaching / total:.0%} of the steps' time")


if __name__ == "__main__":
    main(sys.argv[1:])
