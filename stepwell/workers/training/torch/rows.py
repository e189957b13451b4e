"""How the ranks of a replica share a packed row."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from stepwell.workers.models.packed import Attend
from stepwell.workers.training.collectives import ulysses
from stepwell.workers.training.data import MicroBatch
from stepwell.workers.training.torch.mesh import Mesh


@dataclass(frozen=True)
class Share:
    """What one rank computes of a row."""

    ids: Tensor
    positions: Tensor
    """Of the tokens that its attention blocks read. Under sequence parallelism those are more than `ids`."""
    attend: Attend
    scored: Tensor
    """Which of the row's targets it scores."""
    sources: Tensor
    """For each of those, the place in `ids` whose output predicts it."""


def share_row(micro: MicroBatch, mesh: Mesh) -> Share:
    assert micro.attention is not None
    context, tensor, sequence = mesh.context, mesh.tensor, mesh.parallel.sequence
    length = len(micro.ids) // mesh.row_parts
    start = length * (mesh.replica if sequence else context).rank()
    scored = ((micro.sources >= start) & (micro.sources < start + length)).nonzero()[:, 0]
    if not sequence:
        scored = scored[tensor.rank() :: tensor.size()]
    return Share(
        ids=micro.ids[start : start + length],
        positions=micro.attention.positions.chunk(context.size())[context.rank()],
        attend=partial(ulysses, micro.attention, context) if context.size() > 1 else micro.attention,
        scored=scored,
        sources=micro.sources[scored] - start,
    )
