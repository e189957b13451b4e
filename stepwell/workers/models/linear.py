"""Faster float32 linear layers on x86 CPUs.

torch sends float32 products to MKL. On an AMD EPYC with AVX-512, oneDNN is about twice as fast, but
torch reaches it only through a private operator that has no gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

_FEW_ROWS = range(12, 129)
"""oneDNN rearranges its second operand in every call. With this many rows, swapping the operands is faster."""
_TYPICAL_ROWS = 16
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
"""With AVX2 alone, oneDNN wins only when decoding."""


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def use_onednn(model: nn.Module) -> None:
    """Reroutes the model's plain linear layers. Their parameters and names stay as they are."""
    if has_onednn():
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = _Linear


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if has_torch_function((input,)):
        return _overridden(onednn_linear, input, weight, bias)
    if input.numel() == 0 or not (_HAS_AVX512 or torch.is_inference_mode_enabled()):
        return nn.functional.linear(input, weight, bias)
    rows = input.reshape(-1, input.shape[-1])
    if torch.is_grad_enabled():
        output: Tensor = _Product.apply(rows, weight)
    elif torch.is_inference_mode_enabled() and len(rows) in _FEW_ROWS:
        output = _product(weight, rows).T.contiguous()
    else:
        output = _product(rows, weight)
    if bias is not None:
        output = output + bias
    return output.view(*input.shape[:-1], -1)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` by the faster library, for a backward pass of one's own: it has no gradient."""
    return _product(left, right) if _takes_onednn(left) else left @ right.T


def add_product(total: Tensor, left: Tensor, right: Tensor, *, overwrite: bool = False) -> None:
    """Adds `left.T @ right` to `total`, as `product` would compute it."""
    if not _takes_onednn(left):
        total.addmm_(left.T, right, beta=int(not overwrite))
    elif overwrite:
        total.copy_(_product(_transposed(left), right.T))
    else:
        total.add_(_product(_transposed(left), right.T))


@contextmanager
def batched_products_by_onednn() -> Iterator[None]:
    """Inside, torch's own float32 products go to oneDNN if it is faster. It takes about 1 ms to compile a shape."""
    with _matmul_precision("bf16" if _HAS_AVX512 and has_onednn() and _bf16_stays_float32() else "ieee"):
        yield


@cache
def _bf16_stays_float32() -> bool:
    """torch hands such a product to oneDNN only with leave to round to bfloat16, which oneDNN takes only with AMX."""
    if torch.cpu.get_capabilities().get("amx_bf16", True):
        return False
    odd = torch.full((2, 256, 256), 1 + 2**-12)
    with _matmul_precision("bf16"):
        return bool((odd @ torch.ones_like(odd) == 256 + 2**-4).all())


@contextmanager
def _matmul_precision(precision: str) -> Iterator[None]:
    matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        yield
    finally:
        matmul.fp32_precision = before


def prepack_weight(weight: Tensor) -> Tensor:
    """A copy in oneDNN's blocked layout, which oneDNN otherwise makes in every call."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return packed


def prepacked_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if has_torch_function((rows,)):
        return _overridden(prepacked_linear, rows, weight, bias)
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
    return output


def _overridden(linear: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Lets a `TorchFunctionMode` replace the whole of `linear`, as it can torch's own."""
    output: Tensor = handle_torch_function(linear, (input,), input, weight, bias)
    return output


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return onednn_linear(input, self.weight, self.bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return _product(rows, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        return (
            _product(gradient, weight.T) if ctx.needs_input_grad[0] else None,
            _product(_transposed(gradient), rows.T) if ctx.needs_input_grad[1] else None,
        )


def _takes_onednn(operand: Tensor) -> bool:
    return _HAS_AVX512 and has_onednn() and operand.numel() > 0


def _transposed(matrix: Tensor) -> Tensor:
    """`matrix.T.contiguous()`, three times as fast: only torch's shuffle of channels that lie last is vectorised."""
    pixel = matrix.contiguous().view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.native_channel_shuffle(pixel, len(matrix)).view(-1, len(matrix))


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`."""
    # With any other strides than these two kinds, oneDNN takes a reference kernel that is very slow.
    if not right.T.is_contiguous():
        right = right.contiguous()
    return prepacked_linear(left, right, None)
