"""Gradients that are added to `.grad` where they are computed, in memory that every update uses again."""

from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import Tensor, nn

from stepwell.workers.models.linear import add_product

_ALIGNMENT = 16
"""In elements: a cache line."""


class Gradients:
    """One buffer for all. Gradients made anew would lie scattered among the activations, and the heap would grow."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        trained = [each for each in parameters if each.requires_grad]
        *starts, size = accumulate((-(-each.numel() // _ALIGNMENT) * _ALIGNMENT for each in trained), initial=0)
        buffer = torch.empty(size)
        self._places: dict[Tensor, Tensor] = {
            each: buffer[start : start + each.numel()].view(each.shape)
            for each, start in zip(trained, starts, strict=True)
        }

    def of(self, parameter: Tensor) -> Tensor:
        """The sum so far, to be added to in place."""
        if parameter.grad is None:
            parameter.grad = self._places[parameter].zero_()
        return parameter.grad

    def add_product(self, parameter: Tensor, outputs: Tensor, inputs: Tensor) -> None:
        """Adds `outputs.T @ inputs`. The update's first overwrites, which spares a pass of zeros."""
        if is_first := parameter.grad is None:
            parameter.grad = self._places[parameter]
        add_product(self.of(parameter), outputs, inputs, overwrite=is_first)
