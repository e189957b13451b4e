"""From what the trainer sends to what vLLM loads: a whole model, under the names that it was published with."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from pathlib import Path

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from stepwell.configs.policy import PolicyConfig
from stepwell.workers.models.lora import ADAPTER, adapted_layers, add_adapters, lora_delta, trained_parameters
from stepwell.workers.models.skeleton import build_skeleton, layer_of, stored_weights
from stepwell.workers.rollout.checks import strict_weights

Named = Iterable[tuple[str, Tensor]]


class Converter:
    def __init__(self, model_dir: Path, policy: PolicyConfig, device: torch.device, dtype: torch.dtype) -> None:
        self._model_dir, self._device, self._dtype = model_dir, device, dtype
        self._skeleton = model = build_skeleton(model_dir)
        self._buffers = model.state_dict().keys() & dict(model.named_buffers()).keys()
        self._rules = get_model_conversion_mapping(model, add_legacy=False)
        if policy.lora.enabled:
            model = build_skeleton(model_dir)
            add_adapters(model, policy)
        self._expected = trained_parameters(model)
        self._adapted = adapted_layers(model)

    def buckets(self, tensors: Named, *, by_layer: bool = False) -> Iterator[dict[str, Tensor]]:
        """One weight at a time, not copied. If asked, or if the model publishes several as one, a copy of each layer.

        With LoRA, `tensors` are the adapters, and then either the frozen weights or nothing.
        """
        if self._adapted:
            weights = self._merged(iter(tensors))
        else:
            weights = chain(strict_weights(self._expected, tensors), self._stored_buffers())
        by_layer |= any(len(rule.target_patterns) > 1 for rule in self._rules)
        for _, group in groupby(weights, key=lambda item: layer_of(item[0])) if by_layer else _singly(weights):
            bucket = {name: self._cast(name, tensor, copy=by_layer) for name, tensor in group}
            yield revert_weight_conversion(self._skeleton, bucket) if self._rules else bucket

    def _cast(self, name: str, tensor: Tensor, copy: bool = False) -> Tensor:
        return tensor.to(self._device, tensor.dtype if name in self._buffers else self._dtype, copy=copy)

    def _stored_buffers(self) -> Named:
        """Buffers are not trained, but vLLM holds some as parameters, and wants all of those in every update."""
        if self._buffers:
            yield from ((name, data[...]) for name, _, data in stored_weights(self._model_dir) if name in self._buffers)

    def _merged(self, tensors: Iterator[tuple[str, Tensor]]) -> Named:
        """Each update starts from the frozen weights, so rounding never adds up.

        Those from the files are cast first, as the trainer's were, so that every route gives the same bits.
        """
        received = strict_weights(self._expected, islice(tensors, len(self._expected)))
        adapters = {name: tensor.to(self._device, torch.float32, copy=True) for name, tensor in received}
        frozen: Named = ((name, data[...]) for name, _, data in stored_weights(self._model_dir))
        if first := next(tensors, None):
            frozen = chain([first], tensors, self._stored_buffers())
        for name, weight in frozen:
            owner, _, kind = name.rpartition(".")
            if kind == "weight" and (layer := self._adapted.get(owner)) is not None:
                down, up = (adapters[f"{owner}.lora_{side}.{ADAPTER}.weight"] for side in "AB")
                weight = self._cast(name, weight) + lora_delta(layer, down, up)
            yield name, weight


def _singly(weights: Named) -> Iterator[tuple[str, Named]]:
    """As `groupby` with a group for each, but without its look ahead, which would let the weight be overwritten."""
    return ((name, [(name, tensor)]) for name, tensor in weights)
