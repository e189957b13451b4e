"""Tiny random models with a byte-level tokenizer, built without a download."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<turn>"]
PAD, BOS, EOS, TURN = range(4)
VOCAB_SIZE = 260
CHAT_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)

_SIZE = {"hidden_size": 32, "num_hidden_layers": 2}
_LLAMA = _SIZE | {
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "attention_dropout": 0.1,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 16},
    "qwen3_moe": _LLAMA
    | {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True},
    "mixtral": _LLAMA | {"num_local_experts": 4, "sliding_window": None},
    "gpt_oss": _LLAMA | {"head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 1},
    "gpt2": _SIZE | {"num_attention_heads": 4},
    "mistral": _LLAMA | {"sliding_window": 16},
    "gemma2": _LLAMA
    | {
        "head_dim": 8,
        "layer_types": ["full_attention"] * 2,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
    },
    "granite": _LLAMA | {"logits_scaling": 2.0},
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"]},
    "bloom": _SIZE | {"num_attention_heads": 4},
    "mamba": _SIZE | {"state_size": 4},
}


def tiny_tokenizer() -> PreTrainedTokenizerFast:
    """Like Llama 3's, it adds a BOS to plain text although its chat template writes one too."""
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges=[]))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def save_tiny_model(folder: Path, family: str = "llama", seed: int = 0, tied: bool = True, **changes: Any) -> Path:
    config = AutoConfig.for_model(
        family,
        vocab_size=VOCAB_SIZE,
        pad_token_id=PAD,
        bos_token_id=BOS,
        eos_token_id=EOS,
        tie_word_embeddings=tied,
        # Far above the usual 0.02, so that the output really depends on context and position.
        initializer_range=0.2,
        **FAMILIES[family] | changes,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
