"""Megatron's distributed checkpoints, under transformers' names and shapes, so they load at any layout.

Each rank writes the blocks that it holds. The optimizer's own format for changing layouts would first gather its
whole state, and loading it leaves all parameters sharing one step count.
"""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader

from stepwell.errors import RunFailed
from stepwell.workers.training.megatron.weights import Blocks, Shapes

State = Mapping[str, Blocks]
"""The master weights and each of Adam's moments, by the prefix of their keys."""


def save_checkpoint(state: State, steps: int, shapes: Shapes, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        dist_checkpointing.save(_sharded(state, shapes) | {"steps": steps}, folder, validate_access_integrity=False)
    except CheckpointException as error:  # not an `Exception`, so nothing above would catch it
        cause = next(iter(error.failures.values()))[0]
        if isinstance(cause, OSError):
            raise cause from None
        raise RunFailed(f"The checkpoint {folder} could not be written. Is the disk full? {cause}") from None
    if dist.get_rank() == 0:
        # Equal states must give equal bytes, but torch records the folder's path and a random id.
        index = FileSystemReader(folder).read_metadata()
        index.storage_meta = None
        (folder / ".metadata").write_bytes(pickle.dumps(index))


def load_checkpoint(state: State, shapes: Shapes, folder: Path) -> int:
    """Fills `state` in place, and returns the number of optimizer calls behind it."""
    steps, failure = 0, None
    try:
        steps = dist_checkpointing.load(_sharded(state, shapes), folder, validate_access_integrity=False)["steps"]
    except CheckpointException as error:
        failure = repr(next(iter(error.failures.values()))[0])
    except Exception as error:  # Megatron, torch and pickle each raise their own
        failure = repr(error)
    # A rank opens only the files that hold its own blocks.
    failures: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(failures, failure)
    if first := next(filter(None, failures), None):
        raise RunFailed(f"The checkpoint {folder} is incomplete, or not Megatron's for this model: {first[:300]}")
    return steps


def _sharded(state: State, shapes: Shapes) -> dict[str, Any]:
    """Blocks form no regular grid, which is all that Megatron validates. torch checks that they cover each weight."""
    return {
        f"{prefix}{name}/{i}": ShardedTensor(
            key=prefix + name,
            data=block.values,
            dtype=block.values.dtype,
            local_shape=tuple(block.values.shape),
            global_shape=tuple(shapes[name]),
            global_offset=tuple(span.start for span in block.box),
            axis_fragmentations=None,
            replica_id=int(block.is_duplicate),
        )
        for prefix, weights in state.items()
        for name, blocks in weights.items()
        for i, block in enumerate(blocks)
    }
