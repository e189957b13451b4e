"""The Llama architecture in far fewer operations than transformers takes. Their number bounds a decoding step."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.functional import embedding
from torch.overrides import has_torch_function
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from stepwell.workers.models.attention import TreeAttention
from stepwell.workers.models.compute import Compute
from stepwell.workers.models.miniature import tiny_random_model
from stepwell.workers.models.packed import Attend, can_pack
from stepwell.workers.models.skeleton import build_skeleton, weight_files
from stepwell.workers.models.vision import ImageFeatures
from stepwell.workers.rollout.transformers.fused_layer import (
    MKL_TOKENS,
    Layer,
    Layout,
    Linear,
    Norm,
    as_columns,
    as_rows,
)
from stepwell.workers.rollout.transformers.weights import FusedWeights

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
WRAPPERS = ("idefics3", "llava", "mistral3", "smolvlm")
"""Multimodal families that only put their images' features among the embeddings of such a language model."""
_FEW_TOKENS = range(MKL_TOKENS.stop, 97)
"""These go through the layers as columns. With more, oneDNN's rearranging of the weights costs no more."""

log = logging.getLogger(__name__)


class FusedRunner:
    """A `ModelRunner` for models that `can_fuse`. It takes the weights away from the model, but for a tower's."""

    def __init__(self, model: Any, device: torch.device, layout: Layout) -> None:
        body, self._weights = model.get_decoder(), FusedWeights(model, device, layout == "prepacked")
        self._config, self._layout = model.config, layout
        self._embeddings = self._weights.add(body.embed_tokens.weight)
        self._rotary = body.rotary_emb
        self._layers = [Layer(self._weights, layout, layer) for layer in body.layers]
        self._norm = Norm(self._weights, body.norm)
        self._head = Linear(self._weights, layout, model.get_output_embeddings())
        self._weights.move_from_model()

    def hidden_states(
        self, ids: Tensor, positions: Tensor, attend: Attend, features: Sequence[ImageFeatures] = ()
    ) -> Tensor:
        hidden = embedding(ids, self._embeddings.value)
        if features:
            is_image = ids[:, None] == self._config.image_token_id
            hidden.masked_scatter_(is_image, torch.cat([each.embeddings for each in features]).to(hidden.dtype))
        cos, sin = (each[0, :, None] for each in self._rotary(hidden, positions[None]))
        sin[..., : sin.shape[-1] // 2].neg_()  # the sign of the rotation, once for all layers
        if self._takes_columns(hidden):
            columns = as_columns(hidden)
            for layer in self._layers:
                columns = layer.on_columns(columns, cos, sin, attend)
            return self._norm(as_rows(columns, len(ids)))
        for layer in self._layers:
            hidden = layer(hidden, cos, sin, attend)
        return self._norm(hidden)

    def head(self, hidden: Tensor) -> Tensor:
        if self._takes_columns(hidden):
            return as_rows(self._head.on_columns(as_columns(hidden)), len(hidden))
        return self._head(hidden)

    def load(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        self._weights.load(tensors)

    def borrow(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """As `load`, but it computes straight from the tensors where it can, with the same bits as from copies."""
        self._weights.borrow(tensors)

    def weights(self) -> tuple[list[Tensor], list[Tensor]]:
        return self._weights.values(), self._weights.frozen

    def trained(self) -> list[Tensor]:
        return [weight.value for weight in self._weights]

    def use(self, trained: Sequence[Tensor]) -> None:
        for weight, value in zip(self._weights, trained, strict=True):
            weight.use(value)

    def detach(self) -> None:
        for weight in self._weights:
            weight.detach()

    def _takes_columns(self, hidden: Tensor) -> bool:
        """Not under `BatchInvariant`, for which the number of tokens must not choose the kernels."""
        return self._layout == "onednn" and len(hidden) in _FEW_TOKENS and not has_torch_function((hidden,))


def fusable_skeleton(folder: Path, compute: Compute, layout: Layout) -> PreTrainedModel | None:
    """A text model that `can_fuse`, without its weights. None for any other."""
    config, files = AutoConfig.from_pretrained(folder), weight_files(folder)
    if config.model_type not in FAMILIES or not files:
        return None
    # transformers unties a stored head that differs from the embeddings, which only loading shows.
    if config.tie_word_embeddings and any("lm_head.weight" in safe_open(file, "pt").keys() for file in files):  # noqa: SIM118
        return None
    if not (can_pack(config, full_attention=True) and can_fuse(config, layout)):
        return None
    model = build_skeleton(folder)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(compute.dtype)
    nn.Module.to(model.get_decoder().rotary_emb, compute.device)
    return model


@torch.no_grad()
def can_fuse(config: PreTrainedConfig, layout: Layout) -> bool:
    """For a model that takes packed rows: whether a small random one of its kind gives the same logits when fused."""
    if config.model_type in WRAPPERS:
        config = config.get_text_config()
    if config.model_type not in FAMILIES:
        return False
    try:
        model, ids = tiny_random_model(config), torch.arange(1, 14) * 17
        expected = model(input_ids=ids[None], use_cache=False).logits[0]
        fused = FusedRunner(model, ids.device, layout)
        tree = TreeAttention([(len(ids), [])], ids.device, expected.dtype)
        if not (fused.head(fused.hidden_states(ids, tree.positions, tree)) - expected).norm() <= 1e-4 * expected.norm():
            raise ValueError("that changes its logits")
    # transformers may come to build these families in another way, and its own code is always right.
    except Exception as error:
        log.info("%s is not fused, which is slower: %r", config.model_type, error)
        return False
    return True
