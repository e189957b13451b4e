"""A transformers model's logprobs by the fused layers, and deciding whether a model allows that."""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from stepwell.algorithms.sampling import Logprobs
from stepwell.workers.models.attention import TreeAttention
from stepwell.workers.models.miniature import tiny_random_model
from stepwell.workers.models.packed import Attend
from stepwell.workers.training.scores import score_in_chunks
from stepwell.workers.training.torch.fused.attention import ShortAttention, is_short
from stepwell.workers.training.torch.fused.gradients import Gradients
from stepwell.workers.training.torch.fused.head import TargetLogprobs
from stepwell.workers.training.torch.fused.layer import AfterAttention, BeforeAttention, Embed, FinalNorm, Rotation

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")

log = logging.getLogger(__name__)


class FusedModel:
    """For a model that `can_fuse`, with every weight trained or none. The backward pass fills their `.grad`."""

    def __init__(self, model: Any, *, recompute: bool = False) -> None:
        self._model, self._recompute = model, recompute
        self._gradients = Gradients(model.parameters())

    def features(self, ids: Tensor, tree: TreeAttention) -> Tensor:
        """The input of the LM head for a packed row."""
        body, config = self._model.base_model, self._model.config
        table = body.embed_tokens
        hidden: Tensor = Embed.apply(table.weight, ids, table.padding_idx, self._gradients)
        cos, sin = (each[0, :, None] for each in body.rotary_emb(hidden, tree.positions[None]))
        heads = config.num_attention_heads
        attend: Attend = ShortAttention(tree, heads, config.num_key_value_heads) if is_short(tree, heads) else tree
        run = partial(self._layer, Rotation(cos, sin.chunk(2, -1)[0]), attend)
        if self._recompute:
            run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
        for layer in body.layers:
            hidden = run(layer, hidden)
        features: Tensor = FinalNorm.apply(hidden, body.norm, self._gradients)
        return features

    def logprobs(self, features: Tensor, rows: Tensor, targets: Tensor, temperature: float, chunk: int) -> Logprobs:
        """Without top-k and top-p. Each of `targets` follows the row of `features` that `rows` names."""

        def score(rows: Tensor, targets: Tensor) -> Logprobs:
            distinct, rows = rows.unique(return_inverse=True)
            own, head = features.index_select(0, distinct), self._model.get_output_embeddings()
            full = TargetLogprobs.apply(own, rows, targets, head, temperature, self._gradients)
            return Logprobs(full, full)

        return score_in_chunks(score, rows, targets, chunk)

    def _layer(self, rotation: Rotation, attend: Attend, layer: Any, hidden: Tensor) -> Tensor:
        query, key, value = BeforeAttention.apply(hidden, layer, rotation, self._gradients)
        attended = attend(layer, query, key, value, layer.self_attn.scaling).flatten(1)
        output: Tensor = AfterAttention.apply(hidden, attended, layer, self._gradients)
        return output


@torch.no_grad()
def can_fuse(config: PreTrainedConfig) -> bool:
    """Whether a small random model of this kind gives the same logprobs when fused."""
    if config.model_type not in FAMILIES:
        return False
    try:
        model, ids, rows = tiny_random_model(config), torch.arange(1, 14) * 17, torch.arange(12)
        ids %= model.config.vocab_size
        expected = model(input_ids=ids[None], use_cache=False).logits[0].log_softmax(-1)[rows, ids[1:]]
        fused, tree = FusedModel(model), TreeAttention([(len(ids), [])], ids.device, expected.dtype)
        found = fused.logprobs(fused.features(ids, tree), rows, ids[1:], 1.0, len(ids)).full
        if not (found - expected).abs().max() <= 1e-4:
            raise ValueError("that changes its logprobs")
    # transformers may come to build these families in another way, and its own code is always right.
    except Exception as error:
        log.info("%s is not fused for training, which is slower: %r", config.model_type, error)
        return False
    return True
