"""One layer of the fused path, with its tokens as rows or as columns.

oneDNN rearranges a product's second operand in every call, and reads the first where it lies. With tokens as columns,
the weight is the first operand and the tokens are already as oneDNN wants them. So a few tokens are multiplied about as
fast by plain weights, which may be the trainer's own, as by a prepacked copy.
"""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, rms_norm
from torch.overrides import has_torch_function

from stepwell.workers.models.linear import prepacked_linear
from stepwell.workers.models.packed import Attend
from stepwell.workers.rollout.transformers.weights import FusedWeights

Layout = Literal["torch", "onednn", "prepacked"]
"""Plain weights in torch's products, plain ones in oneDNN's, or copies in oneDNN's own layout."""

MKL_TOKENS = range(2, 5)
"""For these few, MKL has a kernel that reads plain weights at the memory's rate."""
_VECTOR = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
"""float32 values in a register."""


def as_columns(rows: Tensor) -> Tensor:
    """Transposed, and padded with zeros to whole registers, or to a small one."""
    spare = -len(rows) % (_VECTOR if len(rows) > 8 else 8)
    return _transposed(pad(rows, (0, 0, 0, spare)) if spare else rows)


def as_rows(columns: Tensor, count: int) -> Tensor:
    """Undoes `as_columns`."""
    return _transposed(columns[:, :count])


def _transposed(matrix: Tensor) -> Tensor:
    # With a third dimension torch takes its general copy. Its copy for matrices is slower, and has one thread.
    return matrix.T[None].contiguous()[0]


def _plain_product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if len(rows) not in MKL_TOKENS or has_torch_function((rows,)):
        return prepacked_linear(rows, weight, bias)
    output = weight.mm(rows.T).T.contiguous()
    return output if bias is None else output.add_(bias)


class Linear:
    """Linear layers with one input, as one product."""

    def __init__(self, weights: FusedWeights, layout: Layout, *layers: Any) -> None:
        self._weight = weights.add(*(layer.weight for layer in layers), may_prepack=True)
        self._bias = None if layers[0].bias is None else weights.add(*(layer.bias for layer in layers))
        self._product = {"torch": linear, "onednn": _plain_product, "prepacked": prepacked_linear}[layout]

    def __call__(self, rows: Tensor) -> Tensor:
        return self._product(rows, self._weight.value, self._bias.value if self._bias else None)

    def on_columns(self, columns: Tensor) -> Tensor:
        output = prepacked_linear(self._weight.value, columns.T, None)
        return output.add_(self._bias.value[:, None]) if self._bias else output


class Norm:
    def __init__(self, weights: FusedWeights, norm: Any) -> None:
        self._weight, self._size, self._eps = weights.add(norm.weight), norm.weight.shape, norm.variance_epsilon

    def __call__(self, rows: Tensor) -> Tensor:
        return rms_norm(rows, self._size, self._weight.value, self._eps)

    def on_columns(self, columns: Tensor) -> Tensor:
        scale = (columns * columns).mean(0).add_(self._eps).rsqrt_()
        return (columns * scale).mul_(self._weight.value.unsqueeze(1))


class Layer:
    def __init__(self, weights: FusedWeights, layout: Layout, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._head_size, self._scale, self._activation = attention.head_dim, attention.scaling, mlp.act_fn.forward
        self._heads = [each.out_features // self._head_size for each in (attention.q_proj, attention.k_proj)]
        self._first_norm = Norm(weights, layer.input_layernorm)
        self._qkv = Linear(weights, layout, attention.q_proj, attention.k_proj, attention.v_proj)
        self._head_norms = [Norm(weights, each) for name, each in attention.named_children() if name.endswith("_norm")]
        self._out = Linear(weights, layout, attention.o_proj)
        self._second_norm = Norm(weights, layer.post_attention_layernorm)
        self._gate_up = Linear(weights, layout, mlp.gate_proj, mlp.up_proj)
        self._down = Linear(weights, layout, mlp.down_proj)

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        hidden = self._out(self._attend(self._qkv(self._first_norm(hidden)), cos, sin, attend)).add_(hidden)
        gate, up = self._gate_up(self._second_norm(hidden)).chunk(2, -1)
        return self._down(self._activation(gate).mul_(up)).add_(hidden)

    def on_columns(self, hidden: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        """`hidden` and the result are `as_columns`. Attention takes rows."""
        qkv = as_rows(self._qkv.on_columns(self._first_norm.on_columns(hidden)), len(cos))
        hidden = self._out.on_columns(as_columns(self._attend(qkv, cos, sin, attend))).add_(hidden)
        gate, up = self._gate_up.on_columns(self._second_norm.on_columns(hidden)).chunk(2)
        return self._down.on_columns(self._activation(gate).mul_(up)).add_(hidden)

    def _attend(self, qkv: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        heads = qkv.view(len(qkv), -1, self._head_size)
        rotated, value = heads.split_with_sizes([sum(self._heads), self._heads[1]], 1)
        if self._head_norms:
            parts = zip(self._head_norms, rotated.split_with_sizes(self._heads, 1), strict=True)
            rotated = torch.cat([norm(part) for norm, part in parts], 1)
        rotated = (rotated * cos).addcmul_(rotated.roll(self._head_size // 2, -1), sin)
        query, key = rotated.split_with_sizes(self._heads, 1)
        return attend(self, query, key, value, self._scale).flatten(1)
