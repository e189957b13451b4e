"""Where a step's seconds and a run's memory go, beside what this machine's matrix and memory rates allow.

python benchmarks/phases.py [--gsm8k TRAIN.jsonl]
"""

import argparse
import json
import os
import tempfile
import time
import timeit
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
from harness import GIB, machine, memory_of, start
from versus_trl import MODEL, settings_for, workloads

from stepwell.records import views
from stepwell.records.journal import Journal

STEPS, GROUP = 9, 8
OPTIMIZER_BYTES = 36
"""For each parameter: the norm reads 4, AdamW reads 16 and writes 12, and the fingerprint reads 4."""
PROGRAMS = {"fork_server": "fork server", "ray": "Ray", "prefect": "Prefect's server", "grader": "scorer"}


def rates() -> tuple[float, float]:
    """The best FLOP/s of a large fp32 product, by MKL or oneDNN, and the best bytes/s of a read."""
    import torch

    from stepwell.workers.models.linear import has_onednn, prepacked_linear

    def best(work) -> float:
        return min(timeit.repeat(work, number=1, repeat=12))

    matrix, vector = torch.randn(2048, 2048), torch.randn(2**27)
    products = [lambda: matrix @ matrix.T] + [lambda: prepacked_linear(matrix, matrix, None)] * has_onednn()
    return 2 * 2048**3 / min(map(best, products)), vector.nbytes / best(vector.sum)


def sizes(chats: list) -> tuple[int, int, int]:
    """The parameters of the layers and of the head, and the tokens of the prompts."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    prompts = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    head = model.lm_head.weight.numel()
    return model.num_parameters() - head, head, sum(map(len, prompts))


def in_own_process(function, *args):
    """So that this one shares no library's pages with the run."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def memory_by_part(driver: int, journal: Journal) -> Counter:
    names, parts = {driver: "driver"}, Counter()
    if journal.commits.last_number():
        names |= {worker["pid"]: worker["role"] for worker in views.status(journal)["workers"]}
    for pid, size in memory_of(driver).items():
        with suppress(psutil.Error):
            command = " ".join(psutil.Process(pid).cmdline())
            parts[names.get(pid) or next((name for word, name in PROGRAMS.items() if word in command), "other")] += size
    return parts


def profile(folder: Path, chats: list, new_tokens: int, flops: float, bandwidth: float) -> None:
    journal, peak = Journal(folder), Counter()
    settings = settings_for(folder.with_suffix(".jsonl"), chats, new_tokens)
    driver = start("train", "quickstart", *settings, f"grpo.max_num_steps={STEPS}", "--run-dir", folder)
    while driver.poll() is None:
        if journal.commits.last_number() < STEPS:
            peak = max(peak, memory_by_part(driver.pid, journal), key=Counter.total)
        time.sleep(2)
    steps = [journal.commits[step].metrics for step in range(2, STEPS + 1)]
    body, head, prompts = in_own_process(sizes, chats)
    replies = GROUP * len(chats) * median(step["train/mean_gen_tokens_per_sample"] for step in steps)
    decoding = max((new_tokens - 1) * 4 * (body + head) / bandwidth, 2 * (body + head) * replies / flops)
    products = 6 * (body * (prompts + replies) + head * replies) / flops
    floors = {
        "rollout": 2 * body * prompts / flops + decoding,
        "train": products + OPTIMIZER_BYTES * (body + head) / bandwidth,
    }
    for name in (name for name in steps[0] if name.startswith("timing/train/")):
        phase, seconds = name.rpartition("/")[2], median(step.get(name, 0) for step in steps)
        print(f"  {phase:16} {seconds:6.3f} s" + (f", floor {floors[phase]:.2f} s" if phase in floors else ""))
    by_part = {name: round(size / GIB, 2) for name, size in peak.most_common()}
    print(f"  peak {peak.total() / GIB:.2f} GiB: {json.dumps(by_part)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gsm8k", help="a local copy of GSM8K's training rows; default: the hub's")
    loads, (flops, bandwidth) = workloads(parser.parse_args().gsm8k), in_own_process(rates)
    print(f"{machine()}; {flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("STEPWELL_HOME", f"{scratch}/home")
        for name, load in loads.items():
            print(name)
            profile(Path(scratch, name), *load, flops, bandwidth)


if __name__ == "__main__":
    main()
