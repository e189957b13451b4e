"""How time and memory grow with prompts, reply length and rows, on a tiny model; and planning for many ranks.

python benchmarks/growth.py
"""

import json
import os
import random
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import NOISE_REWARD, machine, start, tiny_model, watch

from stepwell.algorithms.advantages import grpo_advantages
from stepwell.algorithms.packing import Shape, plan_trees
from stepwell.algorithms.sharding import plan_shards
from stepwell.configs.grpo import AdvantageEstimatorConfig
from stepwell.records.journal import Journal


def plan(samples: int, ranks: int) -> float:
    """The driver's advantages, and what each rank does: all shards, and its own micro-batches."""
    rng, groups = random.Random(0), [i // 16 for i in range(samples)]
    prompts, replies = [100 + group % 400 for group in groups], [rng.randint(1, 4000) for _ in groups]
    began = time.perf_counter()
    grpo_advantages([rng.random() for _ in groups], groups, AdvantageEstimatorConfig())
    shard = plan_shards(groups, prompts, replies, ranks)[0]
    plan_trees([Shape(groups[i], prompts[i], replies[i]) for i in shard], 8192)
    return time.perf_counter() - began


def main() -> None:
    print(f"{machine()}\nplanning 16,384 samples for 256 ranks: {plan(16384, 256):.2f} s")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("STEPWELL_HOME", f"{scratch}/home")
        with (million := Path(scratch, "million.jsonl")).open("w") as file:
            file.writelines(json.dumps({"question": f"What is {i} + 1?", "answer": i + 1}) + "\n" for i in range(10**6))
        base = [f"policy.model_name={tiny_model(Path(scratch, 'tiny'))}", NOISE_REWARD, "data.validation=null"]
        base += ["grpo.max_num_steps=5", "policy.generation.max_new_tokens=32"]
        cases = {
            "10 x the prompts": ["grpo.num_prompts_per_step=40"],
            "10 x the reply length": ["policy.generation.max_new_tokens=320"],
            "4 prompts, 32 tokens": [],
            "a million rows": [f"data.train={million}"],
        }
        for number, (name, settings) in enumerate(cases.items()):
            journal, began = Journal(Path(scratch, str(number))), time.time()
            driver = start("train", "quickstart", *base, *settings, "--run-dir", journal.folder)
            while not journal.commits.last_number() and driver.poll() is None:
                time.sleep(0.1)
            status = Path(f"/proc/{driver.pid}/status").read_text()
            driver_mib, (_, gib) = int(status.partition("VmHWM:")[2].split()[0]) // 1024, watch(driver)
            steps = [commit.metrics for commit in journal.commits][1:]
            seconds = median(step["timing/train/total_step_time"] for step in steps)
            tokens = median(8 * step["train/prompts"] * step["train/mean_gen_tokens_per_sample"] for step in steps)
            print(f"{name}: {seconds:.2f} s and {tokens:.0f} reply tokens a step, peak {gib:.2f} GiB; ", end="")
            print(f"step 1 done after {journal.commits[1].time - began:.0f} s, driver {driver_mib} MiB", flush=True)


if __name__ == "__main__":
    main()
