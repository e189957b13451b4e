"""Runs a part of the soak, and sums up all parts so far. Its status is 1 if any of their runs has failed.

python -m benchmarks.soak FOLDER [--faults 300] [--seed N] [--only VICTIM_OR_KIND ...]
"""

import argparse
import hashlib
import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import stepwell
from benchmarks.harness import machine, tiny_model
from benchmarks.soak import checks, results, scenarios
from benchmarks.soak.mlflow_server import MlflowServer
from benchmarks.soak.plan import RandomPlan
from benchmarks.soak.scenarios import Scenario
from benchmarks.soak.trial import Trial
from stepwell.records import files

_STALL_S = 180
"""A frozen Prefect can hold a command up for a minute and a half."""
_USERS_SERVICES = ("PREFECT_", "MLFLOW_TRACKING_", "MLFLOW_REGISTRY_", "RAY_ADDRESS", "STEPWELL_AUTH")


def code_digest() -> str:
    """Of all that decides a twin's results."""
    sources = [*sorted(Path(stepwell.__file__).parent.rglob("*.py")), scenarios.CODE, Path(scenarios.__file__)]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]


def train(args: argparse.Namespace, name: str, scenario: Scenario, plan: RandomPlan | None) -> tuple[Trial, list[str]]:
    """In a new folder, with a STEPWELL_HOME of its own. Returns the findings that need no twin."""
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=args.folder))
    words = scenario.write_project(folder, args.folder / "model", args.steps, args.patience)
    env = {"STEPWELL_HOME": str(folder / "home"), "PREFECT_HOME": str(folder / "home/prefect")}
    env |= scenarios.library_timeouts(args.patience)
    with MlflowServer(folder / "mlflow") if scenario.mlflow == "server" else nullcontext() as mlflow:
        trial = Trial(folder, words, env, plan, stall_s=_STALL_S * args.patience, mlflow=mlflow)
        findings = trial.run()
        findings += checks.against_its_past(trial.watcher.first_seen, trial.output.read_text(errors="replace"))
        if trial.has_finished:
            findings += checks.in_mlflow(trial.journal)
    return trial, findings


def twin_of(args: argparse.Namespace, scenario: Scenario) -> dict:
    file = args.folder / "twins" / f"{scenario.workload}-{scenario.ranks}-{args.steps}-{code_digest()}.json"
    if not file.exists():
        trial, findings = train(args, "twin", scenario.twin, None)
        if findings := findings or checks.check_twin(twin := checks.outcome(trial.journal)):
            sys.exit("\n  ".join([f"A run without faults failed. See {trial.journal.folder.parent}", *findings]))
        files.replace(file, json.dumps(twin).encode())
        shutil.rmtree(trial.journal.folder.parent)
    return json.loads(file.read_bytes())


def run_seed(args: argparse.Namespace, seed: int) -> dict:
    twin, began = twin_of(args, scenario := Scenario.of(seed)), time.monotonic()
    trial, findings = train(args, f"seed-{seed}", scenario, RandomPlan(seed, args.only))
    if trial.has_finished:
        findings += checks.against_twin(trial.journal, twin)
    if not findings:
        shutil.rmtree(trial.journal.folder.parent)
    return {
        "seed": seed,
        "scenario": asdict(scenario),
        "code": code_digest(),
        "seconds": round(time.monotonic() - began, 1),
        "findings": findings,
        "folder": str(trial.journal.folder.parent) if findings else None,
        "faults": trial.faults,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("folder", type=lambda text: Path(text).resolve(), help="for the results, the twins and the failed runs")
    add("--faults", type=int, default=300, help="start runs until this part has had so many; 0 only sums up")
    add("--seed", type=int, help="the first run's; by default, the one after the folder's highest")
    add("--steps", type=int, default=32, help="of each run")
    add("--patience", type=float, default=1, help="multiplies every deadline, for a slow or busy machine")
    add("--only", nargs="+", default=(), metavar="NAME", help="victims and kinds, as the summary names them")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that nothing stays frozen
    for name in [name for name in os.environ if name.startswith(_USERS_SERVICES)]:
        del os.environ[name]
    print(machine(), flush=True)
    file, count = args.folder / "results.jsonl", 0
    if args.faults and not (args.folder / "model").exists():
        with files.new_folder(args.folder / "model") as partial:
            tiny_model(partial)
    after_highest = max((result["seed"] + 1 for result in results.read(file)), default=0)
    seeds = itertools.count(after_highest if args.seed is None else args.seed)
    while count < args.faults:
        results.append(file, result := run_seed(args, next(seeds)))
        print(results.line(result), flush=True)
        count += max(1, len(result["faults"]))  # so that it ends even if `--only` matches nothing
    print(f"\n{results.summary(everything := results.read(file))}")
    sys.exit(any(result["findings"] for result in everything))


if __name__ == "__main__":
    main()
