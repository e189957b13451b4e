"""Running an unmodified transformers model on a packed row, and deciding whether a model allows it.

Training packs windows, sinks and recurrent layers too. What keeps a KV cache of its own, or splits a row over ranks,
takes only full attention and a bare LM head.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from stepwell.workers.models.attention import TreeAttention
from stepwell.workers.models.families import two_way_layers
from stepwell.workers.models.head import own_logits
from stepwell.workers.models.miniature import tiny_random_model
from stepwell.workers.models.recurrent import route_recurrent_layers

Attend = Callable[[object, Tensor, Tensor, Tensor, float], Tensor]
"""Takes a layer, its query, key and value, and the scale. All tensors are (tokens, heads, head size)."""

IMPLEMENTATION = "stepwell"
_RECURRENT_TYPES = {"linear_attention", "conv"}
_LAYER_TYPES = {"full_attention", "sliding_attention", *_RECURRENT_TYPES}
# Chunks and caps can be too wide to show in a short probe.
_REFUSED_SETTINGS = ("attention_chunk_size", "attn_logit_softcapping")
_HARMLESS_ARGUMENTS = {
    *("position_ids", "use_cache", "is_causal", "return_dict", "logits_to_keep"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}

log = logging.getLogger(__name__)


class _Unpackable(Exception):
    pass


def hidden_states(model: PreTrainedModel, ids: Tensor, positions: Tensor, attend: Attend, **images: Any) -> Tensor:
    """The input of the LM head, for a flat row of tokens. Needs `enable_packing`. `images` is `VisionTower.inputs`."""
    inputs = {"input_ids": ids[None], "position_ids": positions.unsqueeze(-2)} | images
    output = model.base_model(**inputs, use_cache=False, attend=attend)
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def enable_packing(model: PreTrainedModel) -> bool:
    """Switches a model with full attention to packed rows if that keeps its output the same. Leaves others alone."""
    original = model.config.get_text_config()._attn_implementation  # transformers has a public setter, but no getter
    if _allows(model.config, lambda: model, full_attention=True):
        return True
    if model.config.get_text_config()._attn_implementation != original:
        _set_attention(model, original)
    return False


def can_pack(config: PreTrainedConfig, *, full_attention: bool = False) -> bool:
    """Whether a small random model of this kind takes packed rows. With `full_attention`, as `enable_packing` asks."""
    return _allows(config, lambda: tiny_random_model(config), full_attention)


def use_packed_rows(model: PreTrainedModel) -> None:
    """For a model that `can_pack`. Its tower keeps transformers' attention."""
    _set_attention(model, IMPLEMENTATION)
    if is_hybrid(model.config):
        route_recurrent_layers(model)


def _set_attention(model: PreTrainedModel, name: str) -> None:
    model.set_attn_implementation(name if model.config.get_text_config() is model.config else {"text_config": name})


def _allows(config: PreTrainedConfig, build: Callable[[], PreTrainedModel], full_attention: bool) -> bool:
    try:
        _check_config(config, full_attention)
        _probe(build(), full_attention)
    # A model that was not written for this can fail in any way, and plain rows are always right.
    except Exception as error:
        log.info("%s takes no packed rows%s: %r", config.model_type, " with full attention" * full_attention, error)
        return False
    return True


def _layer_types(config: PreTrainedConfig) -> set[str]:
    text = config.get_text_config()
    windowed = getattr(text, "sliding_window", None)
    return set(getattr(text, "layer_types", None) or ["sliding_attention" if windowed else "full_attention"])


def is_hybrid(config: PreTrainedConfig) -> bool:
    kinds = _layer_types(config)
    return "full_attention" in kinds and not kinds.isdisjoint(_RECURRENT_TYPES)


def _check_config(config: PreTrainedConfig, full_attention: bool) -> None:
    text = config.get_text_config()
    if text.sub_configs:
        raise _Unpackable("it is made of several models")
    if others := _layer_types(config) - ({"full_attention"} if full_attention else _LAYER_TYPES):
        raise _Unpackable(f"it has {min(others)} layers")
    if full_attention and two_way_layers(config):
        raise _Unpackable("an image's tokens see those after them")
    for setting in _REFUSED_SETTINGS + ("final_logit_softcapping",) * full_attention:
        if getattr(text, setting, None):
            raise _Unpackable(f"it sets {setting}")


@torch.no_grad()
def _probe(model: PreTrainedModel, full_attention: bool) -> None:
    """Compares two prompts with their replies, packed, to the model's own forward pass on a row for each reply."""
    # Hybrids never claim that they take another backend, though their attention layers do.
    if not (model.is_backend_compatible() or is_hybrid(model.config)):
        raise _Unpackable("its attention can't be replaced")
    text, head = model.config.get_text_config(), model.get_output_embeddings()
    ids = torch.arange(1, 22, device=model.device) * 17 % text.vocab_size
    rows = torch.tensor([[*range(8)], [0, 1, 2, *range(8, 13)], [*range(13, 21)]], device=model.device)
    expected = model(input_ids=ids[rows], use_cache=False).logits.float()
    if full_attention:
        bare = head(model.base_model(input_ids=ids[rows], use_cache=False).last_hidden_state)
        if not torch.equal(bare.float(), expected):
            raise _Unpackable("its logits are not the output of its LM head")

    tree = TreeAttention([(3, [5, 5]), (6, [2])], model.device, model.dtype)
    layers: list[object] = []

    def attend(layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        layers.append(layer)
        return tree(layer, query, key, value, scale)

    use_packed_rows(model)
    packed = own_logits(model, hidden_states(model, ids, tree.positions, attend if full_attention else tree))
    if full_attention and not len(layers) == len(set(layers)) == text.num_hidden_layers:
        raise _Unpackable("not every layer attends exactly once")
    tolerance = 1e-4 if model.dtype == torch.float32 else 5e-2
    if not (packed[rows].float() - expected).norm() <= tolerance * expected.norm():
        raise _Unpackable("packing changes its logits")


def _attention(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Callable[..., Tensor],
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    unknown = [name for name in others.keys() - _HARMLESS_ARGUMENTS if others[name] is not None]
    if unknown or dropout or attention_mask is not None:
        raise _Unpackable(f"its attention takes {sorted(unknown) or 'a mask or dropout'}")
    options = {name: each for name, each in (("window", sliding_window), ("sinks", s_aux)) if each is not None}
    # Under autocast, the rotary embedding leaves query and key in float32.
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return attend(layer, query, key, value, scaling or query.shape[-1] ** -0.5, **options)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)
