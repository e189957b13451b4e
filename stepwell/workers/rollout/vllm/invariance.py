"""Whether an engine's replies depend neither on the batch nor on the prefix cache."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from stepwell.workers.rollout.protocol import TurnRequest
from stepwell.workers.rollout.vllm.decoding import Decoding

if TYPE_CHECKING:
    from vllm import LLM

_FAMILIES = frozenset(
    {"exaone4", "gpt_oss", "granite", "granitemoe", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe"}
)
"""Those that vLLM lists as validated for its batch-invariant mode, less the ones with latent or linear attention.

These read a prompt with other arithmetic than they decode with, so a cached turn differs from one computed again.
"""
_ATTENTION = frozenset({"CPU_ATTN", "FLASH_ATTN", "TRITON_ATTN"})
_TRIAL_TOKENS = 16
"""As many as a block of rows on a CPU, so that the LM head is tried in each place of one."""


def has_invariant_kernels(llm: "LLM", device: torch.device) -> bool:
    """For an engine that was asked for them: whether they cover this model on this device."""
    config = llm.llm_engine.vllm_config
    model: Any = config.model_config
    if device.type == "cuda":
        from vllm.platforms import current_platform

        # For other sizes, vLLM chooses its all-reduce by the size of the batch.
        is_aligned = model.get_hidden_size() * model.dtype.itemsize % 16 == 0
        if not current_platform.has_device_capability(80) or not (is_aligned or config.parallel_config.world_size == 1):
            return False
    # Past its trained length, dynamic RoPE follows the batch's longest row in models that vLLM takes from transformers.
    text = model.hf_text_config
    is_dynamic = (getattr(text, "rope_parameters", None) or {}).get("rope_type") == "dynamic"
    if is_dynamic and model.max_model_len > text.max_position_embeddings:
        return False
    backends: list[list[str]] = llm.collective_rpc("attention_backends")
    return model.hf_config.model_type in _FAMILIES and _ATTENTION.issuperset(backends[0])


def passes_trial(llm: "LLM", decoding: Decoding) -> bool:
    """Decodes a reply alone, and then gets each of its tokens again from a prompt, in one batch that shares a prefix.

    vLLM does not promise that its mode holds across the prefix cache, nor a BLAS that it treats a block's rows alike.
    """
    config = llm.llm_engine.vllm_config
    model = config.model_config
    tokens = min(_TRIAL_TOKENS, model.max_model_len // 2)
    # The reply starts in the second block of the cache, so the first is shared.
    length = min(config.cache_config.block_size + 3, model.max_model_len - tokens)
    prompt = [(7 * position + 1) % model.get_vocab_size() for position in range(length)]
    request = TurnRequest(prompt, 0, tokens, None, ())
    (alone,) = decoding.run([request])
    llm.reset_prefix_cache()
    prompts = [prompt + alone.ids[:count] for count in range(len(alone.ids))]
    together = decoding.run([replace(request, prompt_ids=ids, max_new_tokens=1) for ids in prompts])
    llm.reset_prefix_cache()
    return [reply.logprobs[0] for reply in together] == alone.logprobs
