"""The model families that Megatron can train, and where their weights go. Nothing here imports Megatron."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Settings = dict[str, Any]


def _qwen3_moe(config: Any) -> Settings:
    return {
        "qk_layernorm": True,
        "num_moe_experts": config.num_experts,
        "moe_ffn_hidden_size": config.moe_intermediate_size,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_pre_softmax": not config.norm_topk_prob,
    }


FAMILIES: dict[str, Callable[[Any], Settings]] = {
    "llama": lambda config: {},
    "qwen2": lambda config: {"add_qkv_bias": True},
    "qwen3": lambda config: {"qk_layernorm": True},
    "qwen3_moe": _qwen3_moe,
}
"""For each `model_type`, the `TransformerConfig` settings in which a family differs from Llama."""


class Source(NamedTuple):
    """The transformers weights that make up one of Megatron's, stacked by rows."""

    names: tuple[str, ...]
    split: Literal["rows", "columns", "heads", "halves"] | None = None
    """What tensor parallelism divides. `heads` alternates between the weights, one key-value head at a time.
    `halves` takes rows from each half of a weight."""


def _layer(*names: str) -> tuple[str, ...]:
    return tuple(f"model.layers.{{layer}}.{name}" for name in names)


SOURCES = {
    "embedding.word_embeddings.weight": Source(("model.embed_tokens.weight",), "rows"),
    "decoder.final_layernorm.weight": Source(("model.norm.weight",)),
    "output_layer.weight": Source(("lm_head.weight",), "rows"),
    "input_layernorm.weight": Source(_layer("input_layernorm.weight")),
    "self_attention.linear_qkv.weight": Source(_layer(*(f"self_attn.{x}_proj.weight" for x in "qkv")), "heads"),
    "self_attention.linear_qkv.bias": Source(_layer(*(f"self_attn.{x}_proj.bias" for x in "qkv")), "heads"),
    "self_attention.q_layernorm.weight": Source(_layer("self_attn.q_norm.weight")),
    "self_attention.k_layernorm.weight": Source(_layer("self_attn.k_norm.weight")),
    "self_attention.linear_proj.weight": Source(_layer("self_attn.o_proj.weight"), "columns"),
    "pre_mlp_layernorm.weight": Source(_layer("post_attention_layernorm.weight")),
    "mlp.linear_fc1.weight": Source(_layer("mlp.gate_proj.weight", "mlp.up_proj.weight"), "rows"),
    "mlp.linear_fc2.weight": Source(_layer("mlp.down_proj.weight"), "columns"),
    "mlp.router.weight": Source(_layer("mlp.gate.weight")),
    "mlp.experts.linear_fc1.weight": Source(_layer("mlp.experts.gate_up_proj"), "halves"),
    "mlp.experts.linear_fc2.weight": Source(_layer("mlp.experts.down_proj"), "columns"),
}
"""Keyed by Megatron's name without its layer and expert numbers. transformers stacks a layer's experts."""


def architecture(config: Any) -> Settings:
    """A transformers config as `TransformerConfig` settings."""
    return {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "gated_linear_unit": True,
        "add_bias_linear": False,
    } | FAMILIES[config.model_type](config)
