"""The LM head and its log-softmax in one, over blocks of the vocabulary that fit the cache.

autograd would make three tensors of the logits' size, and a gradient as large as the head, for every chunk.
"""

from typing import Any

import torch
from torch import Tensor

from stepwell.workers.models.linear import add_product, product
from stepwell.workers.training.torch.fused.gradients import Gradients

BLOCK = 1536


class TargetLogprobs(torch.autograd.Function):
    """The logprob of each of `targets` over the whole vocabulary, after the row of `features` that `rows` names."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, rows: Tensor, targets: Tensor, head: Any, temperature: float, gradients: Gradients
    ) -> Tensor:
        features, columns = features / temperature, targets % BLOCK
        picked, maxima, sums, kept = [], [], [], []
        for weight in head.weight.split(BLOCK):
            logits = product(features, weight)
            picked.append(logits[rows, columns.clamp(max=len(weight) - 1)])
            maxima.append(logits.amax(1))
            sums.append(logits.sub_(maxima[-1][:, None]).exp_().sum(1))
            if ctx.needs_input_grad[0]:
                kept.append(logits)
        highest = torch.stack(maxima).amax(0)
        scales = torch.stack(maxima).sub_(highest).exp_()
        total = (scales * torch.stack(sums)).sum(0)
        ctx.arguments = rows, targets, head.weight, temperature, gradients
        ctx.save_for_backward(features, scales.div_(total), *kept)  # a block times its scale is its probabilities
        return torch.stack(picked).gather(0, targets[None] // BLOCK)[0] - highest[rows] - total.log()[rows]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, targets, whole, temperature, gradients), (features, scales, *kept) = ctx.arguments, ctx.saved_tensors
        scales = scales * gradient.new_zeros(len(features)).index_add_(0, rows, gradient, alpha=-1)
        to_features, blocks, columns = torch.zeros_like(features), targets // BLOCK, targets % BLOCK
        parts = zip(whole.split(BLOCK), gradients.of(whole).split(BLOCK), kept, scales, strict=True)
        for block, (weight, to_weight, exponentials, scale) in enumerate(parts):
            to_logits, is_here = exponentials * scale[:, None], blocks == block
            to_logits.index_put_((rows[is_here], columns[is_here]), gradient[is_here], accumulate=True)
            to_features += product(to_logits, weight.T)
            add_product(to_weight, to_logits, features)
        return to_features.div_(temperature), *(None,) * 5
