"""Builds two trainer ranks, calls a custom method on them, and makes one update with a custom loss.

python examples/research/one_update.py [MODEL]
"""

import sys
from pathlib import Path

from transformers import AutoTokenizer

import stepwell

model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(model)
prompt = tokenizer.encode("Two and two make")
samples = [
    stepwell.Sample(0, prompt, tokenizer.encode(reply, add_special_tokens=False), advantage=advantage)
    for reply, advantage in ((" four", 1.0), (" five", -1.0))
]
settings = {
    "model_name": model,
    "parallel": {"data": 2},
    "optimizer": {"lr": 1e-5},
    "worker_extension_cls": f"{Path(__file__).parent / 'worker.py'}:ResearchWorker",
}

with stepwell.Policy({"policy": settings}) as policy:
    print("Parameters on each rank:", policy.call("count_parameters"))
    print("One argument each:", policy.call_each("count_parameters", [{"containing": "mlp"}, {"containing": "attn"}]))
    before = policy.logprobs(samples)
    print("Gradient norm:", policy.update(samples)["grad_norm"])
    after = policy.logprobs(samples)

print("Log-odds of four over five:", *(f"{sum(right) - sum(wrong):.4f}" for right, wrong in (before, after)))
