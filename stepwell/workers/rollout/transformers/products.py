"""Matrix products in which a row's bits depend neither on the other rows nor on their number."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from stepwell.workers.models.linear import prepack_weight

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Takes rows, a weight as (outputs, inputs), and a bias."""

_BLOCK_SIZES = (4, 8, 16, 24, 32, 48, 64, 128, 256)
_REFERENCE_SIZE = 16
_MOST_PADDING = 7


class BlockProducts:
    """Libraries choose a kernel, and so an order of summation, by shape. So rows are multiplied in blocks of a few
    fixed sizes: for each shape of weight, those that a trial has shown to sum every row in the same order.
    """

    def __init__(self) -> None:
        self._sizes: dict[object, list[int]] = {}

    def __call__(self, product: Product, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        layout = weight.is_mkldnn or weight.stride()
        kind = product, weight.shape, weight.dtype, layout, bias is None, torch.get_num_threads()
        if kind not in self._sizes:
            self._sizes[kind] = agreeing_sizes(product, weight, bias)
        sizes, rows, outputs = self._sizes[kind], input.reshape(-1, input.shape[-1]), []
        while left := len(rows):
            fitting = [size for size in sizes if size <= left + _MOST_PADDING] or sizes[:1]
            size = next((size for size in fitting if size >= left), fitting[-1])
            block, rows = rows[:size], rows[size:]
            # Some kernels also go by their operands' alignment.
            if size > left or block.data_ptr() % 64 or not block.is_contiguous():
                block = pad(block, (0, 0, 0, size - len(block))).contiguous()
            outputs.append(product(block, weight, bias)[:left])
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs or [input.new_empty(0, len(weight))])
        return output.view(*input.shape[:-1], len(weight))


def agreeing_sizes(product: Product, weight: Tensor, bias: Tensor | None) -> list[int]:
    """The block sizes that give a row the same bits in every place. It reads only the layout of `weight` and `bias`."""
    row, trial_weight = _cancelling_operands(weight)
    trial_bias = None if bias is None else torch.zeros_like(bias)
    expected = product(row.repeat(_REFERENCE_SIZE, 1), trial_weight, trial_bias)[0]
    sizes = [
        size for size in _BLOCK_SIZES if (product(row.repeat(size, 1), trial_weight, trial_bias) == expected).all()
    ]
    return sizes if _REFERENCE_SIZE in sizes else [1]


def _cancelling_operands(like: Tensor) -> tuple[Tensor, Tensor]:
    """A row and a weight whose exact product is zero. The computed one is all rounding error, so that even in bfloat16
    it shows the order of summation.
    """
    (outputs, inputs), random = like.shape, torch.Generator().manual_seed(0)
    shape = min(outputs, 61) + 1, inputs // 2
    half = torch.randn(shape, generator=random) * torch.randn(shape, generator=random).mul(2).exp()
    mirrored = half[:, torch.randperm(shape[1], generator=random)]
    row = pad(torch.cat([half[:1], mirrored[:1]], 1), (0, inputs % 2)).to(like.dtype)
    patterns = pad(torch.cat([half[1:], -mirrored[1:]], 1), (0, inputs % 2)).to(like.dtype)
    weight = patterns[torch.arange(outputs) % len(patterns)]
    if like.is_mkldnn:
        return row, prepack_weight(weight)
    return row, weight if like.is_contiguous() else torch.empty_like(like).copy_(weight)
