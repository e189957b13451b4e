"""The configs of real models, written from their published figures."""

from transformers import AutoConfig

_KEYS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
_TIED, _HEADS = {"tie_word_embeddings": True}, {"head_dim": 128}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS = {
    "Qwen/Qwen2.5-0.5B-Instruct": ("qwen2", (896, 4864, 24, 14, 2), _TIED),
    "Qwen/Qwen2.5-Math-1.5B-Instruct": ("qwen2", (1536, 8960, 28, 12, 2), _TIED),
    "Qwen/Qwen3-1.7B": ("qwen3", (2048, 6144, 28, 16, 8), _HEADS | _TIED),
    "Qwen/Qwen3-8B": ("qwen3", (4096, 12288, 36, 32, 8), _HEADS),
    "Qwen/Qwen3-30B-A3B": ("qwen3_moe", (2048, 6144, 48, 32, 4), _HEADS | _EXPERTS),
}
GPU_RECIPES = {
    "gsm8k-1gpu": (1, 22.4),
    "gsm8k-async": (2, 22.4),
    "math-8gpu": (8, 39.4),
    "megatron-8b": (8, 79.1),
    "megatron-30b-a3b": (32, 79.1),
}
"""The GPUs that each shipped recipe names, and the GiB that cards of 24, 40 and 80 GB really offer."""


def write_config(folder, name, **changes):
    """Writes a folder that holds nothing but config.json."""
    family, sizes, others = MODELS[name]
    settings = {"vocab_size": 151936, "dtype": "bfloat16", "tie_word_embeddings": False}
    AutoConfig.for_model(family, **settings | dict(zip(_KEYS, sizes, strict=True)) | others | changes).save_pretrained(
        folder
    )
    return folder
