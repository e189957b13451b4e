"""A decoder layer's parts before and after attention. Tensors are (tokens, size) or (tokens, heads, head size).

They keep only the results of matrix products, and compute norms and activations again in the backward pass. That is
half of what autograd keeps. They take transformers' modules, and read their weights at each call.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, silu

from stepwell.workers.models.linear import product
from stepwell.workers.training.torch.fused.gradients import Gradients


class Rotation(NamedTuple):
    """The rotary embedding, as (tokens, 1, head size) and (tokens, 1, half of that)."""

    cos: Tensor
    sin: Tensor

    def __call__(self, heads: Tensor, sign: int = 1) -> Tensor:
        """A `sign` of -1 gives the transpose, and so the gradient."""
        rotated = heads * self.cos
        (first, second), (new_first, new_second) = heads.chunk(2, -1), rotated.chunk(2, -1)
        new_first.addcmul_(second, self.sin, value=-sign)
        new_second.addcmul_(first, self.sin, value=sign)
        return rotated


class _Norm:
    """An RMS norm applied to `rows`, with what its backward pass needs."""

    def __init__(self, module: Any, rows: Tensor) -> None:
        self._weight: Tensor = module.weight
        squares = torch.linalg.vector_norm(rows, dim=-1, keepdim=True).square_()
        self._scale = squares.div_(rows.shape[-1]).add_(module.variance_epsilon).rsqrt_()
        self._unit: Tensor = rows * self._scale

    def output(self) -> Tensor:
        return self._unit * self._weight

    def backward(self, gradient: Tensor, gradients: Gradients) -> Tensor:
        size, both = len(self._weight), gradient * self._unit
        gradients.of(self._weight).add_(both.view(-1, size).sum(0))
        along = (both @ self._weight)[..., None]
        return (
            torch.mul(gradient, self._weight, out=both).addcmul_(self._unit, along, value=-1 / size).mul_(self._scale)
        )


def _linear(module: Any, rows: Tensor) -> Tensor:
    output = product(rows, module.weight)
    return output if module.bias is None else output.add_(module.bias)


def _linear_backward(module: Any, rows: Tensor, gradient: Tensor, gradients: Gradients) -> Tensor:
    gradients.add_product(module.weight, gradient, rows)
    if module.bias is not None:
        gradients.of(module.bias).add_(gradient.sum(0))
    return product(gradient, module.weight.T)


class Embed(torch.autograd.Function):
    """Its gradient goes to the rows that were read. autograd would make one as large as the whole table."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding_id: int | None, gradients: Gradients) -> Tensor:
        ctx.arguments = weight, ids, padding_id, gradients
        return embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        weight, ids, padding_id, gradients = ctx.arguments
        if padding_id is not None:
            gradient = gradient.masked_fill((ids == padding_id)[:, None], 0)
        gradients.of(weight).index_add_(0, ids, gradient)
        return (None,) * 4


class BeforeAttention(torch.autograd.Function):
    """From the residual stream to query, key and value."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, layer: Any, rotate: Rotation, gradients: Gradients) -> tuple[Tensor, ...]:
        attention, rows = layer.self_attn, _Norm(layer.input_layernorm, hidden).output()
        query, key, value = (
            _linear(module, rows).view(len(rows), -1, attention.head_dim)
            for module in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        ctx.arguments = layer, rotate, gradients
        if hasattr(attention, "q_norm"):
            ctx.save_for_backward(hidden, query, key)
            query, key = _Norm(attention.q_norm, query).output(), _Norm(attention.k_norm, key).output()
        else:
            ctx.save_for_backward(hidden)
        return rotate(query), rotate(key), value

    @staticmethod
    def backward(ctx: Any, to_query: Tensor, to_key: Tensor, to_value: Tensor) -> tuple[Tensor | None, ...]:
        (layer, rotate, gradients), (hidden, *heads) = ctx.arguments, ctx.saved_tensors
        attention, to_query, to_key = layer.self_attn, rotate(to_query, -1), rotate(to_key, -1)
        if heads:
            to_query = _Norm(attention.q_norm, heads[0]).backward(to_query, gradients)
            to_key = _Norm(attention.k_norm, heads[1]).backward(to_key, gradients)
        norm = _Norm(layer.input_layernorm, hidden)
        rows = norm.output()
        to_rows = _linear_backward(attention.q_proj, rows, to_query.flatten(1), gradients)
        to_rows += _linear_backward(attention.k_proj, rows, to_key.flatten(1), gradients)
        to_rows += _linear_backward(attention.v_proj, rows, to_value.flatten(1), gradients)
        return norm.backward(to_rows, gradients), None, None, None


class AfterAttention(torch.autograd.Function):
    """Adds attention's output and then the MLP's to the residual stream."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, attended: Tensor, layer: Any, gradients: Gradients) -> Tensor:
        hidden = _linear(layer.self_attn.o_proj, attended).add_(hidden)
        mlp, rows = layer.mlp, _Norm(layer.post_attention_layernorm, hidden).output()
        gate, up = _linear(mlp.gate_proj, rows), _linear(mlp.up_proj, rows)
        ctx.arguments = layer, gradients
        ctx.save_for_backward(attended, hidden, gate, up)
        return _linear(mlp.down_proj, silu(gate).mul_(up)).add_(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (layer, gradients), (attended, hidden, gate, up) = ctx.arguments, ctx.saved_tensors
        mlp, active = layer.mlp, silu(gate)
        to_units = _linear_backward(mlp.down_proj, active * up, gradient, gradients)
        norm = _Norm(layer.post_attention_layernorm, hidden)
        rows = norm.output()
        to_rows = _linear_backward(mlp.up_proj, rows, active.mul_(to_units), gradients)
        to_gate = torch.ops.aten.silu_backward.grad_input(to_units.mul_(up), gate, grad_input=to_units)
        to_rows += _linear_backward(mlp.gate_proj, rows, to_gate, gradients)
        to_hidden = norm.backward(to_rows, gradients).add_(gradient)
        return to_hidden, _linear_backward(layer.self_attn.o_proj, attended, to_hidden, gradients), None, None


class FinalNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, module: Any, gradients: Gradients) -> Tensor:
        ctx.arguments = module, gradients
        ctx.save_for_backward(hidden)
        return _Norm(module, hidden).output()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        module, gradients = ctx.arguments
        return _Norm(module, *ctx.saved_tensors).backward(gradient, gradients), None, None
