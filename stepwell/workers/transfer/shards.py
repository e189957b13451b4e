"""What a rank holds of a model's weights, in terms that are the same for every backend and layout."""

from typing import NamedTuple

from torch import Tensor

Box = tuple[range, ...]
"""The indices of a rectangular part of a weight, for each dimension."""


class Block(NamedTuple):
    box: Box
    values: Tensor
    """A view of what the rank holds."""
    is_duplicate: bool
    """Whether another rank holds the same numbers, and is the one to save, hash and send them."""

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(span.start, span.stop) for span in self.box)
