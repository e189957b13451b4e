"""The quick start on several seeds: time, memory and accuracy, also under plain transformers.

python benchmarks/quickstart.py [SEED ...]
"""

import os
import sys
import tempfile
from pathlib import Path

from harness import machine, measure, report

from stepwell.environments import ages


def plain_accuracy(folder: Path) -> float:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    tokenizer.padding_side = "left"
    rows = ages.rows("validation")
    system = {"role": "system", "content": "Answer briefly."}
    chats = [[system, {"role": "user", "content": row["prompt"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    replies = model.generate(**inputs, max_new_tokens=12, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    reasons = ["stop" if tokenizer.eos_token_id in reply else "length" for reply in replies.tolist()]
    texts = tokenizer.batch_decode(replies, skip_special_tokens=True)
    return sum(map(ages.exact, texts, (row["answer"] for row in rows), reasons)) / len(rows)


def main(seeds: list[str]) -> None:
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("STEPWELL_HOME", f"{scratch}/home")  # so the first run creates the databases
        for seed in seeds:
            folder = Path(scratch, f"seed-{seed}")
            seconds, gib = measure("train", "quickstart", f"grpo.seed={seed}", "--run-dir", folder)
            before, *_, after = (line.get("validation/accuracy") for line in report("metrics", folder))
            print(f"seed {seed}: {before:.0%} to {after:.0%} in {seconds:.0f} s, peak {gib:.1f} GiB", flush=True)
        for seed in seeds:
            accuracy = plain_accuracy(Path(scratch, f"seed-{seed}", "model"))
            print(f"seed {seed}: {accuracy:.0%} of all 100 held-out rows under plain transformers")


if __name__ == "__main__":
    main(sys.argv[1:] or ["42", "1", "2"])
