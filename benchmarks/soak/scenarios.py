"""What a seed trains, and with which services."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import yaml

CODE = Path(__file__).resolve().with_name("user_code.py")
LAG = 2
_ASYNC = ("grpo.async_grpo.enabled=true", f"grpo.async_grpo.lag={LAG}")
WORKLOADS = {
    "grpo": ("loss_fn.reference_policy_kl_penalty=0.1",),  # which takes a reference
    "async": _ASYNC,
    "agents": (f"env.agent={CODE}:agent",),
    "sft": (),
    "async-agents": (f"env.agent={CODE}:async_agent", *_ASYNC),
}
# A frozen reward process must be noticed as a hung scorer. After `env.timeout_s` its replies would count as unscorable.
_DEADLINES = {"heartbeat": 3, "scorer": 6, "store": 6, "collective": 10, "episode_worker": 10, "startup": 30}
_DEADLINES |= dict.fromkeys(("trainer", "generator", "reference"), 30)
_EPISODE_TIMEOUT_S = 8


@dataclass(frozen=True)
class Scenario:
    workload: str
    ranks: int = 1
    store: str = "simple"
    weight_sync: str = "auto"
    mlflow: str = "embedded"

    @classmethod
    def of(cls, seed: int) -> Self:
        """Any ten seeds in a row take every workload through both stores."""
        rng = random.Random(f"scenario {seed}")
        return cls(
            workload=list(WORKLOADS)[seed % len(WORKLOADS)],
            ranks=rng.choice((1, 1, 2)),
            store=("simple", "mooncake")[seed % 2],
            weight_sync=rng.choice(("auto", "data_plane")),
            mlflow=rng.choice(("embedded", "embedded", "server")),
        )

    @property
    def twin(self) -> "Scenario":
        """Neither the store, nor the route of the weights, nor MLflow may change a result."""
        return Scenario(self.workload, self.ranks)

    def write_project(self, folder: Path, model: Path, steps: int, patience: float) -> list[str]:
        """Writes a recipe and rows, and returns the arguments of `stepwell train`. `patience` scales the deadlines."""
        is_sft = self.workload == "sft"
        rows = [{"prompt": f"What is {i} + {i}?", "completion" if is_sft else "answer": str(2 * i)} for i in range(7)]
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        length = {"max_num_steps": steps, "val_period": 7, "max_val_samples": 2}
        batch = {"batch_size": 4} if is_sft else {"num_prompts_per_step": 2, "num_generations_per_prompt": 3}
        recipe = {
            "policy": {
                "model_name": str(model),
                "optimizer": {"lr": 1e-3},
                "parallel": {"data": self.ranks},
                "generation": {"max_new_tokens": 6, "weight_sync": self.weight_sync},
            },
            "sft" if is_sft else "grpo": length | batch,
            "data": {"train": "rows.jsonl", "validation": "rows.jsonl"},
            "env": {"rewards": [f"{CODE}:score"], "timeout_s": 120 * patience},
            "data_plane": {"backend": self.store},
            "cluster": {"threads_per_worker": 1, "gpus_per_node": 0},
            "checkpointing": {"save_period": 4},
            "recovery": {
                "max_attempts": 20,  # faults come in bursts
                "backoff_s": 0,
                "deadlines": {name: seconds * patience for name, seconds in _DEADLINES.items()},
            },
        }
        if "agents" in self.workload:
            recipe["env"]["episode_timeout_s"] = _EPISODE_TIMEOUT_S * patience
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        return ["recipe.yaml", *WORKLOADS[self.workload]]


def library_timeouts(patience: float) -> dict[str, str]:
    """The libraries' own deadlines, which no recipe sets."""
    return {
        "RAY_health_check_period_ms": "500",
        "RAY_health_check_timeout_ms": str(round(1500 * patience)),
        "RAY_health_check_failure_threshold": "3",
        "MLFLOW_HTTP_REQUEST_TIMEOUT": str(round(3 * patience)),
    }
