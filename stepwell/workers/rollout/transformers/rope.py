"""Rotary embeddings whose frequencies change with the largest position in the batch."""

import sys
from typing import Any

import torch
from torch import nn


class DynamicRope:
    """A model's embeddings of the `dynamic` and `longrope` types. Most models have none."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device = device
        self._stateful: list[tuple[nn.Module, dict[str, str]]] = []
        self.static_length = sys.maxsize
        """Sequences up to this long all get the same frequencies."""
        module: Any
        for module in model.modules():
            types = getattr(module, "rope_type", None) or {}
            for layer_type, rope_type in types.items() if isinstance(types, dict) else [(None, types)]:
                if "dynamic" in rope_type:
                    self._stateful.append((module, {"layer_type": layer_type} if layer_type else {}))
                    self.static_length = min(self.static_length, module.original_max_seq_len)
                elif rope_type == "longrope":
                    settings = module.config.rope_parameters
                    length = settings.get(layer_type, settings)["original_max_position_embeddings"]
                    self.static_length = min(self.static_length, length)

    def reset(self) -> None:
        """A dynamic embedding keeps the frequencies of the longest sequence so far, until it sees a short one."""
        for module, arguments in self._stateful:
            zero = torch.zeros(1, 1, device=self._device)
            module(zero, zero.long(), **arguments)
