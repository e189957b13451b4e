"""The quick start under random SIGKILLs: it must end with the clean run's fingerprint.

python benchmarks/recovery.py [KILLS [SEED]]
"""

import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil
from harness import machine, measure, start

from stepwell.records import views
from stepwell.records.journal import Journal

VICTIMS = ["generator", "scorer", "trainer", "store", "driver", "gcs_server"]


def main(kills: int, seed: int) -> None:
    print(machine())
    rng = random.Random(seed)
    victims = [VICTIMS[i % len(VICTIMS)] for i in range(kills)]
    rng.shuffle(victims)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("STEPWELL_HOME", f"{scratch}/home")
        clean = Journal(Path(scratch, "clean"))
        clean_s, _ = measure("train", "quickstart", "--run-dir", clean.folder)
        repeat_under_kills(["quickstart"], clean, clean_s, victims, rng)


def repeat_under_kills(
    recipe: list[str], clean: Journal, clean_s: float, victims: list[str], rng: random.Random
) -> None:
    """Trains `recipe`, a name and overrides, beside its finished run `clean`. Exits if the two end differently."""
    hit, steps = Journal(clean.folder.with_name("hit")), clean.commits.last_number()
    began, driver = time.monotonic(), start("train", *recipe, "--run-dir", hit.folder)
    lost = defaultdict(list)
    for victim, step in zip(victims, sorted(rng.sample(range(1, steps - 3, 2), len(victims))), strict=True):
        wait_for_commit(hit, driver, step)
        time.sleep(rng.uniform(0, seconds_of(clean, hit.commits.last_number() + 1)))
        done, replays = hit.commits.last_number(), len(replayed_steps(hit))
        if victim == "driver":
            driver.kill()
            driver.wait()
            driver = start("train", *recipe, "--run-dir", hit.folder)
        elif victim == "gcs_server":
            next(each for each in psutil.Process(driver.pid).children(recursive=True) if each.name() == victim).kill()
        else:
            workers = {worker["role"]: worker["pid"] for worker in views.status(hit)["workers"]}
            os.kill(workers[victim], signal.SIGKILL)
        until = min(done + 2, steps)  # an idle worker's death may show only in the next step
        wait_for_commit(hit, driver, until)
        delay = time_between(hit, done, until) - time_between(clean, done, until)
        replayed = replayed_steps(hit)[replays:]
        replay_s = sum(clean.commits[n].metrics["timing/train/train"] for n in replayed)
        lost[victim].append((delay, replay_s))
        print(f"{victim} in step {done + 1}: lost {delay:.1f} s, replaying {len(replayed)} steps", flush=True)
    if driver.wait():
        sys.exit("the run failed")
    print(f"\nclean run {clean_s:.0f} s, with {len(victims)} kills {time.monotonic() - began:.0f} s")
    for victim, figures in lost.items():
        others = [delay - replay_s for delay, replay_s in figures]
        replays = [replay_s for _, replay_s in figures]
        print(f"{victim}: mean {statistics.mean(others):.1f} s, worst {max(others):.1f} s", end="")
        print(f", plus a mean of {statistics.mean(replays):.1f} s of replay" if any(replays) else "")
    ours, theirs = views.status(hit), views.status(clean)
    print(f"fingerprints {ours['fingerprint']} and {theirs['fingerprint']}, {len(ours['recoveries'])} recoveries")
    if ours["fingerprint"] != theirs["fingerprint"] or not ours["exact"]:
        sys.exit("the runs differ")


def wait_for_commit(journal: Journal, driver: subprocess.Popen, step: int) -> None:
    while journal.commits.last_number() < step:
        if driver.poll():
            sys.exit("the run failed")
        time.sleep(0.1)


def seconds_of(journal: Journal, step: int) -> float:
    return journal.metrics_of(step).get("timing/train/total_step_time", 0)


def time_between(journal: Journal, first: int, last: int) -> float:
    return journal.commits[last].time - journal.commits[first].time


def replayed_steps(journal: Journal) -> list[int]:
    return [int(step) for step in re.findall(r"Replaying step (\d+)", (journal.logs / "driver.log").read_text())]


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 12, int(sys.argv[2]) if sys.argv[2:] else 0)
