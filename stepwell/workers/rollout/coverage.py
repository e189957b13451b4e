"""An update must replace every trained weight."""

from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor

from stepwell.errors import RunFailed


def covering(expected: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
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
