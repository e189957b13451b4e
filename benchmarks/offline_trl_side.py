"""TRL's SFTTrainer or DPOTrainer for offline_versus_trl.py, which runs this. Writes each setting's seconds as JSON."""

import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import stepwell  # noqa: F401 - turns telemetry off

# isort: split
import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback

job = json.loads(sys.argv[1])
rows = [json.loads(line) for line in Path(job["rows"]).read_text().splitlines()]
rows.sort(key=lambda row: len(json.dumps(row)))  # so that micro-batches have little padding


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends = []

    def on_step_end(self, *args, **kwargs):
        self.ends.append(time.perf_counter())


def seconds(micro_batch: int, **settings: object) -> list[float]:
    name, clock = job["algorithm"].upper(), Clock()
    with tempfile.TemporaryDirectory() as folder:
        config = getattr(trl, f"{name}Config")(
            output_dir=folder,
            model_init_kwargs={"dtype": torch.float32},
            use_cpu=True,
            bf16=job["precision"] == "bfloat16",
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            learning_rate=job["lr"],
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=len(rows) // micro_batch,
            train_sampling_strategy="sequential",
            pad_to_multiple_of=None,
            max_steps=job["steps"],
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **settings,
        )
        dataset = Dataset.from_list(rows)
        getattr(trl, f"{name}Trainer")(job["model"], args=config, train_dataset=dataset, callbacks=[clock]).train()
    return [after - before for before, after in pairwise(clock.ends)]


Path(job["out"]).write_text(json.dumps([seconds(**each) for each in job["settings"]]))
