"""stepwell and TRL's GRPOTrainer in turn, on the same model, prompts, sample counts and lengths.

uv run --group bench python benchmarks/versus_trl.py [--gsm8k TRAIN.jsonl] [--chart FILE.png]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from statistics import mean, median

from harness import NOISE_REWARD, machine, measure, tiny_model, watch

import stepwell
from stepwell.environments import ages
from stepwell.records.journal import Journal

MODEL, LR, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 1e-7, 4
ROUNDS = 3
"""The two take turns, because a shared machine's speed drifts over minutes."""
TRL_SETTINGS = [(16, None), (8, None), (4, None), (2, None), (1, None)]
"""Micro-batch sizes and KV caches to try. The best size is then tried with a static cache."""


def settings_for(rows: Path, chats: list, new_tokens: int) -> list[str]:
    """The quick start's overrides for a workload, whose `rows` this writes."""
    rows.write_text("".join(json.dumps({"prompt": chat}) + "\n" for chat in chats))
    settings = [f"data.train={rows}", "data.validation=null", NOISE_REWARD, f"policy.optimizer.lr={LR}"]
    settings += [f"grpo.max_num_steps={STEPS}", "grpo.num_prompts_per_step=2"]
    return [*settings, f"policy.generation.max_new_tokens={new_tokens}"]


class Bench:
    def __init__(self, scratch: Path) -> None:
        self.scratch, self._numbers = scratch, count()

    def ours(self, chats: list, new_tokens: int, *overrides: str) -> dict:
        """The wall time between commits, with everything on."""
        journal = Journal(self.scratch / f"run-{next(self._numbers)}")
        settings = [*settings_for(self.scratch / "rows.jsonl", chats, new_tokens), *overrides]
        began, (_, gib) = time.time(), measure("train", "quickstart", *settings, "--run-dir", journal.folder)
        first, *steps = (commit.metrics for commit in journal.commits)
        phases = [name for name in steps[0] if name.startswith("timing/train/")]
        return {
            "seconds": [step["timing/train/total_step_time"] for step in steps],
            "phases": {name.rpartition("/")[2]: median(step.get(name, 0) for step in steps) for name in phases},
            "length": median(step["train/mean_gen_tokens_per_sample"] for step in steps),
            "start": journal.commits[1].time - first["timing/train/total_step_time"] - began,
            "gib": gib,
        }

    def tuned_trl(self, chats: list, new_tokens: int) -> Callable[[], dict]:
        def run(micro_batch: int, cache: str | None, steps: int = 2) -> dict:
            job = {"model": MODEL, "lr": LR, "chats": chats, "new_tokens": new_tokens, "steps": steps}
            job |= {"micro_batch": micro_batch, "cache": cache, "out": str(self.scratch / "trl.json")}
            command = [sys.executable, Path(__file__).with_name("trl_side.py"), json.dumps(job)]
            with (self.scratch / "trl.log").open("w") as log:
                _, gib = watch(subprocess.Popen(command, stdout=log, stderr=log))
            found = json.loads(Path(job["out"]).read_text()) | {"gib": gib}
            print(f"  TRL, micro-batch {micro_batch}, {cache or 'dynamic'} cache: {describe(found)}", flush=True)
            return found

        tried = {settings: run(*settings)["seconds"] for settings in TRL_SETTINGS}
        static = min(tried, key=tried.get)[0], "static"
        tried[static] = run(*static)["seconds"]
        return partial(run, *min(tried, key=tried.get), steps=STEPS)


def pooled(rounds: tuple[dict, ...]) -> dict:
    seconds = [step for each in rounds for step in each["seconds"]]
    return rounds[0] | {"seconds": seconds, "gib": max(each["gib"] for each in rounds)}


def describe(found: dict) -> str:
    seconds = found["seconds"]
    spread = f"{median(seconds):.2f} s a step ({min(seconds):.2f} to {max(seconds):.2f}, mean {mean(seconds):.2f})"
    return f"{spread}, {found['length']:.1f} tokens a reply, peak {found['gib']:.1f} GiB"


def workloads(gsm8k: str | None) -> dict[str, tuple[list, int]]:
    if gsm8k:
        problems = [json.loads(line)["question"] for line in Path(gsm8k).read_text().splitlines()[:2]]
    else:
        from datasets import load_dataset

        problems = load_dataset("openai/gsm8k", "main", split="train")[:2]["question"]

    def chats(recipe: str, prompts: list[str]) -> list:
        system = {"role": "system", "content": stepwell.load_recipe(recipe).data.system_prompt}
        return [[system, {"role": "user", "content": prompt}] for prompt in prompts]

    short = [row["prompt"] for row in ages.rows("train")[:2]]
    return {"short": (chats("quickstart", short), 8), "GSM8K": (chats("gsm8k", problems), 64)}


def draw(results: dict[str, tuple[dict, dict]], file: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2.6), layout="constrained")
    for axes, (name, pair) in zip(figure.subplots(2), results.items(), strict=True):
        bars = axes.barh(["stepwell", "TRL"], [median(each["seconds"]) for each in pair], color=["#1f77b4", "#aaaaaa"])
        axes.bar_label(bars, fmt=" %.1f s")
        axes.set_title(f"{name}: seconds a step, on two CPU cores", loc="left", fontsize=10)
        axes.xaxis.set_visible(False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", help="a local copy of GSM8K's training rows; default: the hub's")
    parser.add_argument("--chart", help="where to save a bar chart")
    args, results = parser.parse_args(), {}
    print(f"{machine()}; medians and ranges of {ROUNDS} runs of {STEPS - 1} steps after the first")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("STEPWELL_HOME", f"{scratch}/home")
        bench, loads = Bench(Path(scratch)), workloads(args.gsm8k)
        tiny = f"policy.model_name={tiny_model(Path(scratch, 'tiny'))}"
        overhead = bench.ours(*loads["short"], tiny, "grpo.max_num_steps=41")  # also creates the databases
        print(f"tiny model, all of it counted as overhead: {describe(overhead)}", flush=True)
        for name, load in loads.items():
            print(name)
            trl, rounds = bench.tuned_trl(*load), []
            for _ in range(ROUNDS):
                ours = bench.ours(*load)
                print(f"  stepwell: {describe(ours)}; {ours['start']:.1f} s from the command to step 1")
                print(f"    {', '.join(f'{phase} {seconds:.2f}' for phase, seconds in ours['phases'].items())}")
                rounds.append((ours, trl()))
            ours, theirs = results[name] = tuple(map(pooled, zip(*rounds, strict=True)))
            print(f"  all runs of stepwell: {describe(ours)}\n  all runs of TRL: {describe(theirs)}")
            print(f"  {median(theirs['seconds']) / median(ours['seconds']):.2f} times as fast as TRL", flush=True)
        skipping = bench.ours(*loads["short"], NOISE_REWARD.replace(":noise", ":first_group_only"))
        print(f"short, with one of the two groups skipped for its equal rewards: {describe(skipping)}")
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
