"""From what the trainer sends to what vLLM loads: a whole model, under the names that it was published with."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path

import torch
from torch import Tensor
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
        if policy.lora.enabled:
            model = build_skeleton(model_dir)
            add_adapters(model, policy)
        self._expected = trained_parameters(model)
        self._adapted = adapted_layers(model)

    def buckets(self, tensors: Named) -> Iterator[dict[str, Tensor]]:
        """One layer at a time, because several of its weights may be published as one."""
        received = strict_weights(self._expected, tensors)
        weights = self._merged(received) if self._adapted else chain(received, self._stored_buffers())
        for _, layer in groupby(weights, key=lambda item: layer_of(item[0])):
            copies = {
                name: tensor.to(self._device, tensor.dtype if name in self._buffers else self._dtype, copy=True)
                for name, tensor in layer
            }
            yield revert_weight_conversion(self._skeleton, copies)

    def _stored_buffers(self) -> Named:
        """Buffers are not trained, but vLLM holds some as parameters, and wants all of those in every update."""
        if self._buffers:
            yield from ((name, data[...]) for name, _, data in stored_weights(self._model_dir) if name in self._buffers)

    def _merged(self, received: Named) -> Named:
        """The base weights plus the adapters. Each update starts from the files, so rounding never adds up."""
        adapters = {name: tensor.to(self._device, torch.float32, copy=True) for name, tensor in received}
        for name, _, data in stored_weights(self._model_dir):
            weight, (owner, _, kind) = data[...], name.rpartition(".")
            if kind == "weight" and (layer := self._adapted.get(owner)) is not None:
                down, up = (adapters[f"{owner}.lora_{side}.{ADAPTER}.weight"] for side in "AB")
                weight = weight.to(self._device) + lora_delta(layer, down, up)
            yield name, weight
