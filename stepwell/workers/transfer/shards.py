"""What a rank holds of a model's weights, in terms that are the same for every backend and layout."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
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


class Shard(NamedTuple):
    shape: torch.Size
    """Of the whole weight."""
    blocks: list[Block]

    @property
    def owned(self) -> list[Block]:
        """Over all ranks, these cover each element of the weight exactly once."""
        return [block for block in self.blocks if not block.is_duplicate and block.values.numel()]


Shards = Mapping[str, Shard]
"""By transformers' names. Every rank lists every weight, in the same order."""
