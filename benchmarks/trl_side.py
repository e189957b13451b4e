"""TRL's GRPOTrainer on one workload of versus_trl.py, which runs this. Writes its steps' times and lengths as JSON."""

import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import stepwell  # noqa: F401 - turns telemetry off

# isort: split
import torch
from datasets import Dataset
from noise_reward import noise
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

job = json.loads(sys.argv[1])
ends, lengths = [], []


class Clock(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        ends.append(time.perf_counter())


def reward(completions, completion_ids, **_):
    lengths.extend(map(len, completion_ids))
    return noise(completions)


with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        output_dir=folder,
        model_init_kwargs={"dtype": torch.float32},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=job["lr"],
        num_generations=8,
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=16 // job["micro_batch"],
        cache_implementation=job["cache"],
        max_completion_length=job["new_tokens"],
        shuffle_dataset=False,
        max_steps=job["steps"],
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = Dataset.from_list([{"prompt": chat} for chat in job["chats"]] * job["steps"])
    GRPOTrainer(job["model"], reward, config, rows, callbacks=[Clock()]).train()
seconds = [after - before for before, after in pairwise(ends)]
Path(job["out"]).write_text(json.dumps({"seconds": seconds, "length": sum(lengths) / len(lengths)}))
