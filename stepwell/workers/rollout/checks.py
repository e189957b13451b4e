"""What every generator checks, so that all refuse the same things in the same words."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from stepwell.errors import RunFailed
from stepwell.workers.rollout.protocol import Request, TurnRequest

NOT_FINITE = "The model's logits are not finite. Its weights are damaged or training diverged."


def check_requests(requests: Sequence[Request | TurnRequest]) -> None:
    if any(len(request.prompt_ids) == 0 or request.max_new_tokens < 1 for request in requests):
        raise ValueError("A request needs a prompt, and room for at least one new token.")


def check_finite(logits: Tensor) -> None:
    if not torch.stack(logits.aminmax()).isfinite().all():
        raise RunFailed(NOT_FINITE)


def strict_weights(
    expected: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Passes `tensors` on, and fails unless they have each expected name once, in its shape."""
    waiting = dict(expected)
    for name, tensor in tensors:
        if name not in waiting:
            raise RunFailed(f"The generator was sent {name}, which it does not have or already got.")
        if tensor.shape != (shape := waiting.pop(name).shape):
            raise RunFailed(f"{name} has shape {list(tensor.shape)}, not {list(shape)}.")
        yield name, tensor
    if waiting:
        raise RunFailed(f"The generator was not sent {len(waiting)} of its weights, such as {min(waiting)}.")
