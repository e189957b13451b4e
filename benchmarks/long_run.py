"""Many steps of a tiny model, with a killed scorer now and then: memory and the store must stay flat.

python benchmarks/long_run.py [STEPS]
"""

import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from harness import machine, memory_of, start, tiny_model

from stepwell.records import views
from stepwell.records.journal import Journal

REWARD = "def score(completion_ids):\n    return sum(completion_ids) % 1000 / 1000\n"


def main(steps: int) -> None:
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("STEPWELL_HOME", f"{scratch}/home")
        tiny_model(Path(scratch, "model"))
        Path(scratch, "reward.py").write_text(REWARD)
        journal = Journal(Path(scratch, "run"))
        settings = [f"policy.model_name={scratch}/model", f"env.rewards=['{scratch}/reward.py:score']"]
        settings += [f"grpo.max_num_steps={steps + 10}", "grpo.num_prompts_per_step=2", "data.validation=null"]
        driver = start("train", "quickstart", *settings, "--run-dir", journal.folder)
        print("step  all MiB  driver  trainer  generator  store  store's peak KiB")
        for step in range(steps // 6, steps + 1, steps // 6):
            while journal.commits.last_number() < step:
                if driver.poll():
                    sys.exit("the run failed")
                time.sleep(0.2)
            pids = {worker["role"]: worker["pid"] for worker in views.status(journal)["workers"]}
            sizes = {pid: size // 2**20 for pid, size in memory_of(driver.pid).items()}
            each = "".join(f"{sizes[pid]:9}" for pid in (driver.pid, pids["trainer"], pids["generator"], pids["store"]))
            peak = journal.metrics_of(step)["data_plane/peak_bytes"] / 1024
            print(f"{step:4}{sum(sizes.values()):8}{each}{peak:9.0f}", flush=True)
            os.kill(pids["scorer"], signal.SIGKILL)
        if driver.wait():
            sys.exit("the run failed")
        seconds = statistics.median(commit.metrics["timing/train/total_step_time"] for commit in journal.commits)
        print(f"median step {seconds:.2f} s, {len(views.status(journal)['recoveries'])} recoveries")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 300)
