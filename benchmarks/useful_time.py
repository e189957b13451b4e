"""The share of the wall time that is useful, in the quick start's workload with a worker killed at a fixed period.

python benchmarks/useful_time.py [--minutes 30] [--kill-every 5] [--no-twin] [KEY=VALUE ...]

Useful time is what an unbroken run takes for the steps that were committed. The wall time runs from the command to the
last commit, so start-up, replacements, replay and repeated phases all count as lost.
"""

import argparse
import itertools
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import Popen

import psutil
from harness import machine, start

from stepwell.records import views
from stepwell.records.identity import last_start, recipe_of
from stepwell.records.journal import Journal

ROLES = ("trainer", "generator", "scorer", "store")
# The task's own rewards saturate within a minute or two, and a group with equal rewards is not trained on.
NOISE = Path(__file__).resolve().with_name("noise_reward.py")
SETTINGS = (
    "env.rewards=[{function: ages, weight: 0.6}, {function: ages_partial, weight: 0.4}, "
    f"{{function: '{NOISE}:noise', weight: 0.01}}]",
    "grpo.max_num_steps=1000000",
)


@contextmanager
def training(journal: Journal, overrides: list[str]) -> Iterator[Popen]:
    driver = start("train", "quickstart", *SETTINGS, *overrides, "--run-dir", journal.folder)
    try:
        yield driver
    finally:
        driver.terminate()
        driver.wait()
        shutil.rmtree(journal.folder / "checkpoints", ignore_errors=True)


def wait_until(driver: Popen, condition) -> None:
    while not condition():
        if driver.poll() is not None:
            sys.exit(f"the run ended with status {driver.returncode}")
        time.sleep(0.2)


def run_with_kills(journal: Journal, overrides: list[str], total_s: float, period_s: float) -> tuple[float, int, list]:
    """The wall time, the last step, and each kill's role and step. A kill comes in the middle of each period."""
    began, kills = time.time(), []
    with training(journal, overrides) as driver:
        for number, role in zip(range(round(total_s / period_s)), itertools.cycle(ROLES)):
            due = began + (number + 0.5) * period_s
            wait_until(driver, lambda due=due: time.time() >= due and journal.commits.last_number())
            wait_until(driver, lambda number=number: journal.recoveries.last_number() >= number)
            pid = next(worker["pid"] for worker in views.status(journal)["workers"] if worker["role"] == role)
            next(child for child in psutil.Process(driver.pid).children(recursive=True) if child.pid == pid).kill()
            kills.append((role, journal.commits.last_number() + 1))
        wait_until(driver, lambda: time.time() >= began + total_s)
        last = max(journal.commits.last_number() + 1, kills[-1][1] + 2)  # or a stall at the end would cost nothing
        wait_until(driver, lambda: last in journal.commits)
    return journal.commits[last].time - began, last, kills


def step_seconds(journal: Journal, last: int) -> dict[int, float]:
    """From commit to commit. The first step's are its own count, which leaves out start-up."""
    commits = [journal.commits[step] for step in range(1, last + 1)]
    between = {commit.step: commit.time - before.time for before, commit in itertools.pairwise(commits)}
    return {1: commits[0].metrics["timing/train/total_step_time"], **between}


def estimate_unbroken(journal: Journal, last: int, kills: list) -> dict[int, float]:
    """A step near a kill counts as the median of the others that have its place in the checkpoint period.

    Unlike a second run, this is not moved by a machine whose speed drifts.
    """
    seconds, period = step_seconds(journal, last), recipe_of(last_start(journal)).checkpointing.save_period
    disturbed = {step + later for _, step in kills for later in range(3)}
    calm = {step: value for step, value in seconds.items() if step not in disturbed and step > 1}
    for step in disturbed:
        alike = [value for other, value in calm.items() if (other - step) % period == 0]
        seconds[step] = min(seconds[step], statistics.median(alike or calm.values()))
    return seconds


def report(label: str, unbroken: dict[int, float], hit: dict[int, float], wall_s: float, kills: list) -> None:
    lost = [(role, sum(hit[n] - unbroken[n] for n in range(step, step + 3))) for role, step in kills]
    print(f"{label}: {sum(unbroken.values()):.1f} s, or {sum(unbroken.values()) / wall_s:.1%} useful")
    print("  seconds lost, replay included:", ", ".join(f"{role} {seconds:.1f}" for role, seconds in lost), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--kill-every", type=float, default=5, metavar="MINUTES")
    parser.add_argument("--no-twin", action="store_true", help="give only the estimate, in half the time")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    if not 0 < args.kill_every <= args.minutes:
        parser.error("--kill-every must be above 0, and at most --minutes")
    print(machine(), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("STEPWELL_HOME", f"{scratch}/home")
        hit, twin = Journal(Path(scratch, "hit")), Journal(Path(scratch, "twin"))
        wall_s, last, kills = run_with_kills(hit, args.overrides, 60 * args.minutes, 60 * args.kill_every)
        fingerprints, status = [hit.commits[step].fingerprint for step in range(1, last + 1)], views.status(hit)
        seconds, replaced = step_seconds(hit, last), [recovery["role"] for recovery in status["recoveries"]]
        print(f"{last} steps and {len(kills)} kills in {wall_s:.1f} s, {wall_s - sum(seconds.values()):.1f} to start")
        report("By its own undisturbed steps", estimate_unbroken(hit, last, kills), seconds, wall_s, kills)
        if replaced != [role for role, _ in kills] or not status["exact"]:
            sys.exit(f"killed {kills}, but replaced {replaced}; exact: {status['exact']}")
        if len(set(fingerprints)) < last:
            sys.exit("some steps did not move the weights")
        if args.no_twin:
            return
        with training(twin, args.overrides) as driver:
            wait_until(driver, lambda: last in twin.commits)
        report("By an unbroken twin", step_seconds(twin, last), seconds, wall_s, kills)
        if twin.commits[last].fingerprint != fingerprints[-1]:
            sys.exit("the runs differ")
        print(f"Both have the fingerprint {fingerprints[-1]}")


if __name__ == "__main__":
    main()
