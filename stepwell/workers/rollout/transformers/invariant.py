"""Running a model on a CPU so that a token's bits do not depend on which other tokens are computed with it."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

from stepwell.workers.models.attention import TreeAttention
from stepwell.workers.models.linear import onednn_linear, prepacked_linear
from stepwell.workers.models.packed import Attend
from stepwell.workers.rollout.transformers.products import BlockProducts
from stepwell.workers.rollout.transformers.runner import ModelRunner

_MOVING = """
    __bool__ __contains__ __get__ __getitem__ __index__ __int__ __iter__ __len__ __setitem__ _set_grad_enabled
    arange bool cat chunk clone contiguous copy_ data_ptr dim embedding empty empty_like expand expand_as flatten
    float gather int is_contiguous is_floating_point item long masked_fill masked_fill_ new_empty new_zeros nonzero
    numel one_hot ones ones_like permute repeat_interleave reshape roll scatter scatter_ size split split_with_sizes
    squeeze stack stride t to tolist transpose type type_as unbind unsqueeze view view_as where zeros zeros_like
"""
_CORRECTLY_ROUNDED = """
    __and__ __eq__ __floordiv__ __invert__ __or__ __rsub__ add add_ bincount clamp clamp_ div div_ dropout eq floor
    ge greater gt histc index_add_ le lt max mul mul_ ne neg neg_ relu square sub
"""
_ROW_BY_ROW = "argsort cumsum layer_norm rms_norm softmax sort topk _attend_as_it_is"
_INVARIANT = frozenset(f"{_MOVING} {_CORRECTLY_ROUNDED} {_ROW_BY_ROW}".split())
_APPROXIMATED = ("cos", "erf", "exp", "gelu", "log", "mish", "rsqrt", "sigmoid", "silu", "sin", "softplus", "tanh")

_VECTORS = 64
"""A multiple of the number of elements that any vectorized loop takes at once."""
_ONE_THREAD = 16384
"""torch splits no elementwise loop of this length among threads."""

log = logging.getLogger(__name__)


class BatchInvariant(TorchFunctionMode):
    """Replaces the functions whose rounding depends on the batch. Model code runs under it unchanged."""

    def __init__(self) -> None:
        super().__init__()
        self._unknown: set[str] = set()
        """Functions that were called, and are neither replaced nor known to be invariant."""
        self._products = BlockProducts()
        self._replacements: dict[str, Callable[..., Tensor]] = {
            **dict.fromkeys(_APPROXIMATED, _without_scalar_tails),
            **dict.fromkeys(("linear", onednn_linear.__name__, prepacked_linear.__name__), self._products),
            **dict.fromkeys(("grouped_mm", "_grouped_mm"), self._grouped_mm),
            **dict.fromkeys(("sum", "mean"), _reduce_rows),
            "addmm": self._addmm,
            "addcmul_": lambda _, total, left, right: total.add_(left * right),  # only some of its loops use an FMA
            "matmul": self._matmul,
            "pow": lambda power, x, n: power(x, n) if n == 2 else _without_scalar_tails(power, x, n),
        }

    def covers(self, runner: ModelRunner, dtype: torch.dtype) -> bool:
        """Whether it knows every function that the model calls."""
        ids = torch.arange(3)
        tree = TreeAttention([(len(ids), [])], ids.device, dtype)
        try:
            with self:
                runner.head(runner.hidden_states(ids, tree.positions, exempt(tree)))
        except TypeError as error:  # a replacement was called in a form that it does not have
            self._unknown.add(str(error))
        if self._unknown:
            log.warning("Episodes are decoded one at a time, since the model uses %s.", sorted(self._unknown))
        return not self._unknown

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if name not in _INVARIANT:
            if replacement := self._replacements.get(name):
                return replacement(func, *args, **kwargs or {})
            self._unknown.add(name)
        return func(*args, **kwargs or {})

    def _addmm(self, _: Any, bias: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
        return self._products(linear, rows, weight.T, bias)

    def _grouped_mm(
        self, _: Any, rows: Tensor, weights: Tensor, offs: Tensor, bias: Tensor | None = None, out_dtype: Any = None
    ) -> Tensor:
        """Each expert's product with the rows that were routed to it."""
        output = rows.new_zeros(len(rows), weights.shape[2])
        for expert, (start, end) in enumerate(pairwise([0, *offs.tolist()])):
            if end > start:
                own_bias = None if bias is None else bias[expert]
                output[start:end] = self._products(linear, rows[start:end], weights[expert].T, own_bias)
        return output.to(out_dtype or rows.dtype)

    def _matmul(self, matmul: Callable[..., Tensor], left: Tensor, right: Tensor) -> Tensor:
        if left.shape[-1] > 1:  # the rotary embedding's outer product sums nothing
            self._unknown.add("matmul")
        return matmul(left, right)


def exempt(attend: Attend) -> Attend:
    """`attend` as one function that `BatchInvariant` does not look into."""
    return partial(_attend_as_it_is, attend)


def _attend_as_it_is(attend: Attend, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    if not has_torch_function((query,)):
        return attend(layer, query, key, value, scale)
    output: Tensor = handle_torch_function(_attend_as_it_is, (query,), attend, layer, query, key, value, scale)
    return output


def _without_scalar_tails(function: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """An elementwise kernel ends each thread's share with a scalar loop, which approximates in another way."""
    flat, count = input.contiguous().view(-1), input.numel()
    if count % _VECTORS:
        flat = pad(flat, (0, -count % _VECTORS))
    parts = [function(part, *args, **kwargs) for part in flat.split(_ONE_THREAD)]
    return (parts[0] if len(parts) == 1 else torch.cat(parts))[:count].view(input.shape)


def _reduce_rows(
    reduce: Callable[..., Tensor], input: Tensor, dim: Any = None, keepdim: bool = False, **rest: Any
) -> Tensor:
    """Only along a contiguous last dimension is every output summed in the same order."""
    if not isinstance(dim, int):
        return reduce(input, dim, keepdim, **rest)
    output = reduce(input.movedim(dim, -1).contiguous(), -1, **rest)
    return output.unsqueeze(dim) if keepdim else output
