"""The tensors of one rank of the trainer, or of the reference model."""

from dataclasses import dataclass

from stepwell.configs.policy import PolicyConfig
from stepwell.workers.memory.shape import ModelShape


@dataclass(frozen=True)
class RankMemory:
    """In bytes, without CUDA's own."""

    weights: float
    """On the GPU between calls."""
    moments: float
    """On the GPU between calls."""
    working: dict[str, float]
    """What a call adds to those at its peak, by kind."""
    checkpoint: float = 0
    """The rank's share of the trained weights and their moments."""
    host: float = 0
    """What it always keeps in main memory."""

    @property
    def peak(self) -> float:
        return self.weights + self.moments + sum(self.working.values())


def compute_bytes(policy: PolicyConfig) -> int:
    return 4 if policy.precision == "float32" else 2


def rank_memory(policy: PolicyConfig, shape: ModelShape, tokens: int, rank: int, *, trains: bool) -> RankMemory:
    parallel, size = policy.parallel, compute_bytes(policy)
    held = shape.parameters / parallel.ranks
    logits = 12 * shape.vocabulary * (policy.logprob_chunk_size if shape.is_packed else tokens)
    if not trains:
        return RankMemory(size * held, 0, {"logits": logits})
    trained = shape.adapters(policy.lora.dim) / parallel.ranks if policy.lora.enabled else held
    layer = tokens * size * (10 * shape.hidden + 4 * shape.mlp + 5 * shape.heads * shape.head_size)
    kept = layer + 4 * tokens * shape.hidden * shape.layers if policy.activation_checkpointing else layer * shape.layers
    working = {"gradients": 4 * trained, "activations": kept / parallel.context / parallel.tensor, "logits": logits}
    working["weight copies"] = 8 * shape.outside_layers
    weights = 4 * trained + size * held * policy.lora.enabled
    if policy.cpu_offload:
        return RankMemory(0, 0, working | {"gradients": 0}, 12 * trained, weights + 12 * trained)
    return RankMemory(weights, 8 * trained, working, 12 * trained)
