"""Faster float32 linear layers on x86 CPUs.

torch sends float32 products to MKL. On an AMD EPYC with AVX-512, oneDNN is about twice as fast, but
torch reaches it only through a private operator that has no gradient.
"""

from collections.abc import Callable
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
            _product(gradient.T, rows.T) if ctx.needs_input_grad[1] else None,
        )


def _product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`."""
    # With any other strides than these two kinds, oneDNN takes a reference kernel that is very slow.
    if not right.T.is_contiguous():
        right = right.contiguous()
    return prepacked_linear(left, right, None)
