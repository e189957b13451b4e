"""The soak's own judgement: a check that can't fail proves nothing. Its slice is in tests/cli/test_runs.py."""

import json
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from benchmarks.soak import checks
from benchmarks.soak.leftovers import Leftovers
from benchmarks.soak.plan import RandomPlan
from benchmarks.soak.scenarios import WORKLOADS, Scenario
from stepwell.configs.loader import load_recipe

MAPS_A_FILE = """
import mmap, sys
file = open(sys.argv[1], "w+b")
file.truncate(1)
memory = mmap.mmap(file.fileno(), 1)
print(flush=True)
sys.stdin.read()
"""


def test_ten_seeds_take_every_workload_through_both_stores_with_valid_recipes(tmp_path):
    covered = set()
    for scenario in map(Scenario.of, range(13, 23)):
        file, *overrides = scenario.write_project(tmp_path, tmp_path, steps=4, patience=1)
        recipe = load_recipe(tmp_path / file, overrides)
        covered.add((recipe.algorithm.section, recipe.algorithm.lag, recipe.env.has_agent, recipe.data_plane.backend))
    assert len(covered) == 2 * len(WORKLOADS)


def test_a_seed_fixes_the_faults_of_each_step_whatever_comes_between():
    def faults(seed, between):
        plan, chosen = RandomPlan(seed), []
        for step in range(20):
            chosen += [plan.choose(rng, "step", step, ["trainer", "driver", "raylet"]) for rng in plan.aims("step")]
            for moment in between:
                plan.aims(moment)
        return chosen

    assert faults(1, []) == faults(1, ["replay", "checkpoint"]) != faults(2, [])


def test_processes_shared_memory_and_scratch_that_are_left_are_found_and_those_of_others_are_not(tmp_path):
    leftovers = Leftovers()
    ours, theirs = (Path("/dev/shm", f"stepwell-test-{uuid.uuid4().hex}") for _ in range(2))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-c", MAPS_A_FILE, ours], **pipes) as seen,
        subprocess.Popen(["cat"], env={"TMPDIR": str(leftovers.scratch)}, **pipes) as unseen,
        subprocess.Popen([sys.executable, "-c", MAPS_A_FILE, theirs], **pipes) as other,
    ):
        try:
            assert seen.stdout.readline() and other.stdout.readline()
            leftovers.note([psutil.Process(seen.pid)])
            (leftovers.scratch / "folder").mkdir()
            found = leftovers.find(tmp_path, tmp_path, grace_s=0)
        finally:
            leftovers.clear()
            ours.unlink()
            theirs.unlink()
        assert [each.partition(":")[0] for each in found[:2]] == ["process left"] * 2
        assert found[2:] == [f"shared memory left: {ours}", f"scratch left: {leftovers.scratch}/folder"]
        assert (seen.wait(), unseen.wait(), other.poll()) == (-9, -9, None)


def test_a_step_that_was_lost_or_committed_twice_is_found(tmp_path):
    (tmp_path / "kept").write_bytes(b"1")
    (tmp_path / "again").write_bytes(b"later")
    seen = {tmp_path / "kept": b"1", tmp_path / "again": b"2", tmp_path / "lost": b"3"}
    assert checks.against_its_past(seen, "step 1/3  reward 0\nstep 2/3  reward 0\nstep 2/3  reward 0\n") == [
        f"lost or written again: {tmp_path}/again",
        f"lost or written again: {tmp_path}/lost",
        "step 2 was committed 2 times",
    ]


@pytest.mark.slow
@pytest.mark.extended
def test_a_second_part_adds_to_the_first_and_a_run_that_differs_from_its_twin_is_kept(tmp_path):
    words = tmp_path, "--faults", 1, "--seed", 0, "--steps", 6, "--patience", 3, "--only", "scorer", "kill"
    command, root = [sys.executable, "-m", "benchmarks.soak", *map(str, words)], Path(__file__).parents[2]
    assert subprocess.run(command, cwd=root).returncode == 0 and not list(tmp_path.glob("seed-*"))
    (twin,) = (tmp_path / "twins").iterdir()
    twin.write_text(json.dumps(json.loads(twin.read_text()) | {"exported weights": {"model.safetensors": "other"}}))
    second = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert second.returncode == 1 and "differs from its twin: exported weights" in second.stdout
    assert " in 2 runs " in second.stdout and len(list(tmp_path.glob("seed-0-*/faults.jsonl"))) == 1
