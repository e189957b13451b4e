"""stepwell and TRL's SFTTrainer and DPOTrainer in turn, on the same model and the same rows of GSM8K.

python benchmarks/offline_versus_trl.py [--gsm8k TRAIN.jsonl] [--precision float32|bfloat16] [sft] [dpo]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from harness import machine, report, start

MODEL, LR, STEPS, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", 1e-7, 3, 2
BATCH_SIZES = {"sft": 16, "dpo": 8}
TRL_SETTINGS = {
    "sft": [*({"micro_batch": size} for size in (2, 4, 8)), {"micro_batch": 4, "padding_free": True}],
    "dpo": [{"micro_batch": size} for size in (1, 2, 4)],
}


def rows_of(algorithm: str, problems: list[dict]) -> list[dict]:
    """Every step trains on all of them. A rejected reply is another problem's solution."""

    def said(role: str, text: str) -> list[dict]:
        return [{"role": role, "content": text}]

    size, rows = BATCH_SIZES[algorithm], []
    for own, other in zip(problems[:size], problems[size:], strict=False):
        right, wrong = said("assistant", own["answer"]), said("assistant", other["answer"])
        replies = {"completion": right} if algorithm == "sft" else {"chosen": right, "rejected": wrong}
        rows.append({"prompt": said("user", own["question"])} | replies)
    return rows


def ours(job: dict, scratch: Path) -> tuple[list[float], int]:
    """The seconds between commits with everything on, and the tokens of a step's sequences."""
    recipe = {
        "policy": {"model_name": MODEL, "precision": job["precision"], "optimizer": {"lr": LR}},
        job["algorithm"]: {"batch_size": BATCH_SIZES[job["algorithm"]], "max_num_steps": STEPS},
        "data": {"train": job["rows"]},
    }
    (scratch / "recipe.yaml").write_text(json.dumps(recipe))
    if status := start("train", scratch / "recipe.yaml", "--run-dir", folder := scratch / "run").wait():
        sys.exit(f"train ended with status {status}")
    tokens = sum(len(each["prompt_ids"] + each["completion_ids"]) for each in report("rollouts", folder, "--step", 1))
    _, *steps = report("metrics", folder)
    phases = (f"{name.rpartition('/')[2]} {value:.2f}" for name, value in steps[-1].items() if "timing/" in name)
    print(f"  stepwell: {', '.join(phases)}", flush=True)
    shutil.rmtree(folder)
    return [step["timing/train/total_step_time"] for step in steps], tokens


def theirs(job: dict, scratch: Path, settings: list[dict], steps: int) -> list[list[float]]:
    job = job | {"model": MODEL, "lr": LR, "settings": settings, "steps": steps, "out": str(scratch / "trl.json")}
    command = [sys.executable, Path(__file__).with_name("offline_trl_side.py"), json.dumps(job)]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(done.stderr)
    found = json.loads(Path(job["out"]).read_text())
    for each, seconds in zip(settings, found, strict=True):
        print(f"  TRL with {each}: {median(seconds):.2f}", flush=True)
    return found


def compare(algorithm: str, precision: str, problems: list[dict], scratch: Path) -> None:
    print(f"{algorithm} in {precision}, seconds a step")
    (file := scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows_of(algorithm, problems)))
    job, settings = {"algorithm": algorithm, "precision": precision, "rows": str(file)}, TRL_SETTINGS[algorithm]
    tried = theirs(job, scratch, settings, 2)
    seconds: dict[str, list[float]] = {"stepwell": [], "TRL": []}
    for _ in range(ROUNDS):  # in turns, because a shared machine's speed drifts over minutes
        own, tokens = ours(job, scratch)
        seconds["stepwell"] += own
        seconds["TRL"] += theirs(job, scratch, [settings[tried.index(min(tried))]], STEPS)[0]
    count, unit = (tokens, "tokens") if algorithm == "sft" else (BATCH_SIZES[algorithm], "pairs")
    for name, each in seconds.items():
        print(f"  {name}: {count / median(each):.4g} {unit} a second ({min(each):.2f} to {max(each):.2f} s a step)")
    print(f"  {median(seconds['TRL']) / median(seconds['stepwell']):.2f} times as fast, on {tokens} tokens", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", default=list(BATCH_SIZES))
    parser.add_argument("--gsm8k", help="a local copy of GSM8K's training rows; default: the hub's")
    parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16"])
    args = parser.parse_args()
    if args.gsm8k:
        problems = [json.loads(line) for line in Path(args.gsm8k).read_text().splitlines()[:32]]
    else:
        from datasets import load_dataset

        problems = load_dataset("openai/gsm8k", "main", split="train[:32]").to_list()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("STEPWELL_HOME", f"{scratch}/home")
        for algorithm in args.algorithms:
            compare(algorithm, args.precision, problems, Path(scratch))


if __name__ == "__main__":
    main()
