"""The sizes of a mixture of experts, which each family's config names in its own way."""

from typing import Any


def expert_count(config: Any) -> int:
    """The routed experts of a layer. 1 for a dense model."""
    return _first(config, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def experts_per_token(config: Any) -> int:
    return _first(config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def _first(config: Any, *names: str) -> int:
    return next(filter(None, (getattr(config, name, None) for name in names)), 1)
