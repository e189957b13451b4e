"""Whole runs on one GPU, with random weights of real shapes: their phases, their memory against `plan`, and kills.

python benchmarks/gpu.py [steps[:NAME,...]] [kills[:NAME,...]] [attention] [key=value ...]
"""

import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import NOISE_REWARD, machine, report, start

SMALL, LARGE = "Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen3-1.7B"
OFFLOAD, EXACT = "policy.generation.colocated.offload=true", "policy.deterministic=true"
LORA, MEGATRON = ("policy.lora.enabled=true", "policy.lora.dim=16"), "policy.backend=megatron"
COMMON = (
    *(NOISE_REWARD, "data.validation=null", "data.system_prompt=null", "policy.generation.backend=transformers"),
    *("policy.generation.max_new_tokens=256", "policy.generation.batch_size=256", "checkpointing.save_period=2"),
    *("grpo.max_num_steps=4", "loss_fn.use_importance_sampling_correction=true"),
)
STEPS = {
    "0.5B": (SMALL, OFFLOAD),
    "0.5B-exact": (SMALL, OFFLOAD, EXACT),
    "0.5B-Megatron": (SMALL, OFFLOAD, MEGATRON),
    "1.7B": (LARGE, OFFLOAD),
    "1.7B-LoRA": (LARGE, OFFLOAD, *LORA),
}
KILLS = {
    "torch": (OFFLOAD, "loss_fn.reference_policy_kl_penalty=0.01"),
    "LoRA": (*LORA, "policy.generation.top_p=0.9"),
    "Megatron": (MEGATRON,),
    "distillation": (OFFLOAD, "distillation.teacher={model}"),
    "SFT": ("sft.max_num_steps=7",),
    "DPO": ("dpo.max_num_steps=7",),
}
PHASES = ("total_step_time", "rollout", "train", "sync_weights", "offload")
PROMPTS = 512
REPLIES = {"sft": ("completion",), "dpo": ("chosen", "rejected")}
SAMPLING = "grpo.", "loss_fn."


def random_model(scratch: Path, name: str) -> Path:
    """With a tokenizer of single bytes. It all but never stops, so every reply has the full length."""
    if not (folder := scratch / name).exists():
        script = f"import gpu; gpu.save_random_model({str(folder)!r}, {name!r})"
        subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True, capture_output=True)
    return folder


def save_random_model(folder: str, name: str) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sys.path.append(str(Path(__file__).parents[1]))
    from tests.tiny import BOS, EOS, PAD, tiny_tokenizer
    from tests.workers.memory.models import write_config

    write_config(folder, name, pad_token_id=PAD, bos_token_id=BOS, eos_token_id=EOS)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)


def recipe(scratch: Path, model: str, *settings: str) -> tuple[str, ...]:
    """`gsm8k-1gpu` on prompts of 50 to 200 tokens."""
    rng = random.Random(0)
    folder = random_model(scratch, model)
    words = [*COMMON, *(each.format(model=folder) for each in settings)]
    if replies := next((REPLIES[key] for word in words if (key := word.partition(".")[0]) in REPLIES), ()):
        words = [word for word in words if not word.startswith(SAMPLING)] + ["grpo=null", "env.rewards=[]"]
    rows = (
        {name: "".join(rng.choices("abcdefgh", k=rng.randint(30, 180))) for name in ("prompt", *replies)}
        for _ in range(PROMPTS)
    )
    (file := scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "gsm8k-1gpu", f"policy.model_name={folder}", f"data.train={file}", *words


def ask_gpu(fields: str) -> str:
    command = ["nvidia-smi", "--id=0", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    return subprocess.check_output(command, text=True).strip()


def steps(scratch: Path, names: list[str], overrides: list[str]) -> None:
    for name in names or STEPS:
        words, folder = recipe(scratch, *STEPS[name], *overrides), scratch / name
        began, driver, used = time.monotonic(), start("train", *words, "--run-dir", folder), 0.0
        while driver.poll() is None:
            used = max(used, int(ask_gpu("memory.used")) / 1024)
            time.sleep(0.2)
        if driver.returncode:
            sys.exit(f"{name} ended with status {driver.returncode}")
        seconds, (_, *lines), (plan,) = time.monotonic() - began, report("metrics", folder), report("plan", *words)
        parts = next(phase for phase in plan["phases"] if phase["name"] == "update")["gpu_parts_gib"]

        def each(metric: str, lines: list[dict] = lines) -> list[float]:
            return [line[metric] for line in lines if metric in line] or [0]

        phases = ", ".join(f"{phase} {statistics.median(each(f'timing/train/{phase}')):.2f}" for phase in PHASES)
        print(
            f"{name}: {seconds:.0f} s in all; {phases}, checkpoint {max(each('timing/train/checkpoint')):.2f}\n"
            f"  MFU {statistics.median(each('performance/train_mfu')):.3f}, "
            f"token_mult_prob_error {max(each('train/token_mult_prob_error')):.4f}\n"
            f"  GiB of the trainer's tensors: {max(each('memory/trainer_peak_gpu_gib')):.2f} "
            f"({max(each('memory/trainer_peak_reserved_gib')):.2f} reserved), "
            f"predicted {sum(parts.values()) - parts['CUDA']:.2f}; "
            f"of the whole GPU: {used:.2f}, predicted {plan['gpu_gib']:.2f}",
            flush=True,
        )
        shutil.rmtree(folder)


def kills(scratch: Path, names: list[str], overrides: list[str]) -> None:
    """A clean run, and one with a SIGKILL in each of three steps."""
    smaller = "grpo.num_prompts_per_step=4", "policy.generation.max_new_tokens=32", "grpo.max_num_steps=7"
    for name in names or KILLS:
        words = recipe(scratch, SMALL, EXACT, *KILLS[name], *smaller, "checkpointing.save_period=3", *overrides)
        for victims in ((), ("generator", "driver", "trainer")):
            folder = scratch / f"{name}-{len(victims)}"
            driver = start("train", *words, "--run-dir", folder)
            for step, victim in zip((1, 3, 5), victims, strict=False):
                while not (folder / f"journal/commits/{step:06d}.json").exists() and driver.poll() is None:
                    time.sleep(0.05)
                pids = worker_pids(folder) | {"driver": driver.pid}
                os.kill(pids.get(victim, pids["scorer"]), signal.SIGKILL)  # SFT and DPO have no generator
                if victim == "driver":
                    driver.wait()
                    driver = start("train", *words, "--run-dir", folder)
            if driver.wait():
                sys.exit(f"{name} ended with status {driver.returncode}")
            (status,) = report("status", folder)
            replaced = [each["role"] for each in status["recoveries"]]
            print(f"{name}: {status['fingerprint']}, exact: {status['exact']}, replaced: {replaced}", flush=True)
            shutil.rmtree(folder)


def worker_pids(folder: Path) -> dict[str, int]:
    """Not from `stepwell status`, which may take longer to start than a step does."""
    from stepwell.records import views
    from stepwell.records.journal import Journal

    return {worker["role"]: worker["pid"] for worker in views.status(Journal(folder))["workers"]}


def attention(*_: object) -> None:
    """One layer's attention, forward and backward, over prompts of 200 lengths that the process has not yet seen."""
    import torch

    from stepwell.workers.models.attention import TreeAttention

    def seconds(lengths: range) -> float:
        began = time.perf_counter()
        for length in lengths:
            like = {"device": "cuda", "dtype": torch.bfloat16, "requires_grad": True}
            query, key, value = (torch.randn(length, heads, 128, **like) for heads in (16, 8, 8))
            TreeAttention([(length, [])], query.device, query.dtype)(None, query, key, value, 0.1).sum().backward()
        torch.cuda.synchronize()
        return time.perf_counter() - began

    for enabled in (False, True):
        torch.backends.cuda.enable_cudnn_sdp(enabled)
        seconds(range(90, 93))
        first, again = seconds(range(100, 300)), seconds(range(100, 300))
        print(f"cuDNN's attention {'on' if enabled else 'off'}: {first:.2f} s, and {again:.2f} s the second time")


def main(words: list[str]) -> None:
    print(f"{machine()}; {ask_gpu('name,driver_version')}", flush=True)
    chosen = dict(word.partition(":")[::2] for word in words if "=" not in word)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("STEPWELL_HOME", f"{scratch}/home")
        for measurement in (steps, kills, attention):
            if measurement.__name__ in chosen or not chosen:
                names = list(filter(None, chosen.get(measurement.__name__, "").split(",")))
                measurement(Path(scratch), names, [word for word in words if "=" in word])


if __name__ == "__main__":
    main(sys.argv[1:])
