"""SFT on more and more rows: the driver's memory must stay flat.

python benchmarks/sft_rows.py [--copy] [ROWS ...]

It trains a tiny model for three steps. With --copy it only checks and copies the rows, in several formats.
Peak memory is the kernel's high-water mark of one process, so this needs Linux.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from harness import machine, start, tiny_model
from pyarrow import json as arrow_json
from pyarrow import parquet

from stepwell.records.journal import Journal

COPY = """
import json, pathlib, sys, time
from stepwell.configs.inputs import DataConfig
from stepwell.environments.datasets import copy_datasets
began = time.process_time()
copy_datasets(DataConfig(**json.loads(sys.argv[1])), pathlib.Path(sys.argv[2]), "sft")
print(time.process_time() - began, pathlib.Path("/proc/self/status").read_text())
"""


def write_rows(file: Path, rows: int) -> None:
    with file.open("w") as lines:
        for n in range(rows):
            turns = {"user": f"What is {n} plus {n % 97}?", "assistant": f"{n} plus {n % 97} is {n + n % 97}."}
            print(json.dumps({"messages": [{"role": k, "content": v} for k, v in turns.items()]}), file=lines)


def peak_mib(status: str) -> int:
    """Zero for a process that has ended."""
    return int(match[1]) // 1024 if (match := re.search(r"VmHWM:\s*(\d+)", status)) else 0


def copy(file: Path, rows: int) -> None:
    parquet.write_table(arrow_json.read_json(file), file.with_suffix(".parquet"))
    cases = {
        "JSONL": {"train": str(file)},
        "JSONL, 1% held out": {"train": str(file), "split_validation_size": 0.01},
        "Parquet": {"train": str(file.with_suffix(".parquet"))},
    }
    for name, data in cases.items():
        output = subprocess.check_output([sys.executable, "-c", COPY, json.dumps(data), file.parent], text=True)
        print(f"{rows:9} rows  {name:20}{float(output.split()[0]):6.1f} s of CPU{peak_mib(output):6} MiB", flush=True)


def train(file: Path, rows: int, model: Path) -> str:
    recipe, journal = file.with_name("recipe.yaml"), Journal(file.with_name(f"run-{rows}"))
    data = {"train": str(file), "split_validation_size": 32}
    policy = {"model_name": str(model), "max_total_sequence_length": 128}
    recipe.write_text(json.dumps({"policy": policy, "data": data, "sft": {"max_num_steps": 3}}))
    began, first_step, peak = time.monotonic(), 0.0, 0
    driver = start("train", recipe, "--run-dir", journal.folder)
    while driver.poll() is None:
        with suppress(OSError):
            peak = max(peak, peak_mib(Path(f"/proc/{driver.pid}/status").read_text()))
        if not first_step and journal.commits.last_number():
            first_step = time.monotonic() - began
        time.sleep(0.1)
    if driver.returncode:
        sys.exit("the run failed")
    return f"{rows:9} rows  first step after {first_step:5.1f} s  driver's peak {peak} MiB"


def main(only_copy: bool, sizes: list[int]) -> None:
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("STEPWELL_HOME", f"{scratch}/home")
        file, model = Path(scratch, "rows.jsonl"), None if only_copy else tiny_model(Path(scratch, "model"))
        if model:  # the first run in a new home also creates its databases
            write_rows(file, 100)
            train(file, 100, model)
        for rows in sizes:
            write_rows(file, rows)
            if model:
                print(train(file, rows, model), flush=True)
            else:
                copy(file, rows)


if __name__ == "__main__":
    main("--copy" in sys.argv, [int(word) for word in sys.argv[1:] if word != "--copy"] or [10**4, 10**5, 10**6])
