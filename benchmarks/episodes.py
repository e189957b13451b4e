"""Concurrent episodes: their speed, their growth with their number, what a lag gains, the tokens computed, and kills.

python benchmarks/episodes.py [tools] [many] [lag] [turns] [kills]
"""

import json
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from episode_code import pause, wait
from harness import NOISE_REWARD, machine, measure, report, start, watch

CODE = Path(__file__).resolve().with_name("episode_code.py")
COMMON = (NOISE_REWARD, "policy.optimizer.lr=1e-7", "data.validation=null", "checkpointing.save_period=99")


def tool_calling_model(folder: Path, tool, tokens: str) -> Path:
    """A tiny model that has learnt by heart to make three calls, and then to say a digit.

    Its `tokens` are single bytes, or SmolLM2's.
    """
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    sys.path.append(str(Path(__file__).parents[1]))
    from stepwell.configs.policy import TokenizerConfig
    from stepwell.environments.prompts import Prompter
    from stepwell.environments.tools import Toolbox
    from tests.tiny import save_tiny_model

    save_tiny_model(folder, hidden_size=64, intermediate_size=128, initializer_range=0.02, attention_dropout=0)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    if tokens == "SmolLM2":
        (tokenizer := AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")).save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    prompter = Prompter(folder, TokenizerConfig(), Toolbox([tool]).schemas)
    call = f"<tool_call>{json.dumps({'name': tool.__name__, 'arguments': {'seconds': 1}})}</tool_call>"
    turn = [{"role": "assistant", "content": call}, {"role": "tool", "content": "ok"}]
    history = [{"role": "user", "content": "Go."}, *turn * 3]
    texts = [prompter.render(history, None) + digit + tokenizer.eos_token for digit in "12"]
    ids, optimizer = torch.tensor(prompter.encode(texts)), torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(500):
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    return folder


def run_tools(scratch: Path, tool, episodes: int, tokens: str = "bytes") -> tuple[float, float]:
    """The median seconds of a step, and the peak GiB."""
    if not (model := scratch / f"{tool.__name__}-{tokens}").exists():
        tool_calling_model(model, tool, tokens)
    (scratch / "rows.jsonl").write_text('{"prompt": "Go."}\n' * episodes)
    group = 8 if episodes % 8 == 0 else 6
    settings = [
        *(f"policy.model_name={model}", f"data.train={scratch}/rows.jsonl", "data.system_prompt=null"),
        *("policy.generation.max_new_tokens=80", "policy.generation.temperature=0.3"),
        *("policy.max_total_sequence_length=1024", f"env.tools=[{CODE}:{tool.__name__}]"),
        *("grpo.max_rollout_turns=4", "grpo.max_num_steps=5", f"env.max_concurrency={episodes}"),
        *(f"grpo.num_prompts_per_step={episodes // group}", f"grpo.num_generations_per_prompt={group}"),
    ]
    folder = scratch / f"{model.name}-{episodes}"
    _, gib = measure("train", "quickstart", *COMMON, *settings, "--run-dir", folder)
    first, *lines = report("metrics", folder)
    step, rollout, train = (median(lines, f"timing/train/{name}") for name in ("total_step_time", "rollout", "train"))
    print(
        f"{episodes} episodes of `{tool.__name__}`, {median(lines, 'train/mean_tool_calls'):.2f} calls and "
        f"{median(lines, 'train/mean_gen_tokens_per_sample'):.0f} sampled {tokens} tokens each: "
        f"{step:.2f} s a step (rollout {rollout:.2f}, train {train:.2f}; "
        f"the first step {first['timing/train/total_step_time']:.2f}), {gib:.2f} GiB"
    )
    return step, gib


def tools(scratch: Path) -> None:
    for tokens in ("SmolLM2", "bytes"):
        run_tools(scratch, wait, 64, tokens)


def many(scratch: Path) -> None:
    (few_s, few_gib), (many_s, many_gib) = (run_tools(scratch, pause, episodes) for episodes in (102, 1024))
    print(f"10 times the episodes: {many_s / few_s:.1f} times the time, {many_gib / few_gib:.2f} times the memory")


def lag(scratch: Path) -> None:
    rates = []
    for steps, settings in ((4, ()), (25, ("grpo.async_grpo.enabled=true", "grpo.async_grpo.lag=4"))):
        folder, os.environ["EPISODE_COUNTER"] = scratch / f"lag-{steps}", str(scratch / f"counter-{steps}")
        episodes = f"env.environment={CODE}:SlowTail", "grpo.max_rollout_turns=3", "env.max_concurrency=80"
        batch = "grpo.num_prompts_per_step=2", f"grpo.max_num_steps={steps}"
        _, gib = measure("train", "quickstart", *COMMON, *episodes, *batch, *settings, "--run-dir", folder)
        seconds = [line["timing/train/total_step_time"] for line in report("metrics", folder)]
        steady = seconds[5:-5] if settings else seconds[1:]  # the first steps fill the queue, and the last empty it
        rates.append(60 / statistics.fmean(steady))
        whole = 60 / statistics.fmean(seconds)
        print(
            f"{'lag 4' if settings else 'sync'}: {rates[-1]:.2f} steps a minute ({whole:.2f} over all), {gib:.1f} GiB"
        )
    print(f"lag 4 takes {rates[1] / rates[0]:.2f} times the steps")


def turns(scratch: Path) -> None:
    episodes = f"env.environment={CODE}:Endless", "grpo.max_rollout_turns=8", "grpo.max_num_steps=1"
    measure("train", "quickstart", *COMMON, *episodes, "--run-dir", folder := scratch / "turns")
    rows = report("rollouts", folder, "--step", 1)
    traces = map(json.loads, (folder / "episodes/train-000001/traces-000000.jsonl").read_text().splitlines())
    replies = [span["tokens"] for trace in traces for span in trace["spans"] if span["kind"] == "reply"]
    prompts = sum(map(len, {tuple(row["prompt_ids"]) for row in rows}))
    # Decoding computes a reply's tokens but the last, which the next turn reads first.
    new = prompts + sum(row["is_generated"].count(False) + 7 for row in rows)
    asked, computed = (sum(each[name] for each in replies) for name in ("prompt", "computed"))
    print(f"{len(rows)} rows for {len(replies)} turns, whose prompts hold {asked:,} tokens, {new:,} of them new")
    print(f"generation computed {computed:,} prompt tokens")
    from stepwell.workers.training.data import plan_micro_batches
    from stepwell.workers.training.sample import Sample

    samples = [Sample(row["group"], row["prompt_ids"], row["completion_ids"]) for row in rows]
    budget = json.loads((folder / "journal/commits/000001.json").read_text())["record"]["settings"][
        "micro_batch_tokens"
    ]
    trees = [tree for part in plan_micro_batches(samples, budget, packed=True) for tree in part]
    replied = sum(len(sample.reply_ids) - 1 for sample in samples)
    trained = sum(len(samples[tree[0]].prompt_ids) for tree in trees) + replied
    print(f"training computed {trained:,} tokens, of {prompts + replied:,} distinct ones, in micro-batches of {budget}")


def kills(scratch: Path) -> None:
    """An agent with random delays: twice, and once more with a SIGKILL in each of four steps."""
    agent = f"env.agent={CODE}:hesitant_agent", "grpo.max_num_steps=9", "grpo.num_prompts_per_step=2"
    for lagged in ((), ("grpo.async_grpo.enabled=true", "grpo.async_grpo.lag=2")):
        for number, victims in enumerate([(), (), ("generator", "episode-worker", "trainer", "driver")]):
            folder = scratch / f"kills-{len(lagged)}-{number}"
            command = "train", "quickstart", *COMMON, "policy.optimizer.lr=1e-5", *agent, *lagged, "--run-dir", folder
            driver = start(*command)
            for step, victim in zip((1, 3, 5, 7), victims, strict=False):
                while not (folder / f"journal/commits/{step:06d}.json").exists():
                    time.sleep(0.1)
                time.sleep(random.uniform(0.5, 2))
                workers = {each["role"]: each["pid"] for each in report("status", folder)[0]["workers"]}
                os.kill(workers.get(victim, driver.pid), signal.SIGKILL)
                if victim == "driver":
                    driver.wait()
                    driver = start(*command)
            watch(driver)
            (status,) = report("status", folder)
            replaced = [each["role"] for each in status["recoveries"]]
            print(f"lag {len(lagged)}: {status['fingerprint']}, exact: {status['exact']}, replaced: {replaced}")
            shutil.rmtree(folder)


def median(lines: list[dict], name: str) -> float:
    return statistics.median(line[name] for line in lines)


def main(names: list[str]) -> None:
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("STEPWELL_HOME", f"{scratch}/home")
        for measurement in (tools, many, lag, turns, kills):
            if measurement.__name__ in names or not names:
                measurement(Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:])
