"""Megatron's distributed checkpoints, under transformers' names and shapes, so they load at any layout.

Each rank writes the blocks that it holds. The optimizer's own format for changing layouts would first gather its
whole state, and loading it leaves all parameters sharing one step count.
"""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.dist_checkpointing.strategies import torch as strategy
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter
from torch.distributed.checkpoint.state_dict_saver import save

from stepwell.errors import RunFailed
from stepwell.workers.training.megatron.weights import Blocks, Shapes
from stepwell.workers.training.snapshot import Destination, Snapshot, Staging

State = Mapping[str, Blocks]
"""The master weights and each of Adam's moments, by the prefix of their keys."""


def take_snapshot(state: State, steps: int, shapes: Shapes, staging: Staging) -> Snapshot:
    sharded = {key: part for key, part in _sharded(state, shapes).items() if part.replica_id == 0}
    for key, copy in staging.copy({key: part.data for key, part in sharded.items()}).items():
        sharded[key].data = copy
    if dist.get_rank() == 0:
        sharded["common_state"] = ShardedObject("common_state", {"steps": steps}, (1,), (0,))
    return partial(_write, sharded)


def _write(sharded: dict[str, Any], destination: Destination) -> None:
    """The steps of `dist_checkpointing.save`, which itself takes neither a process group nor a stream."""
    by_key = strategy._replace_state_dict_keys_with_sharded_keys(sharded)[0]
    planner = strategy.MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    try:
        save(
            strategy.mcore_to_pyt_state_dict(by_key),
            storage_writer=_Writer(destination),
            planner=planner,
            process_group=destination.group,
            no_dist=destination.group is None,
        )
    except CheckpointException as error:  # not an `Exception`, so nothing above would catch it
        cause: BaseException = next(iter(error.failures.values()))[0]
        raise cause from None
    if dist.get_rank() == 0:
        save_config(CheckpointingConfig("torch_dist"), str(destination.folder))


class _Writer(FileSystemWriter):
    def __init__(self, destination: Destination) -> None:
        # Copying ahead would wait for the GPU, which is training. Files are synced as they are closed.
        super().__init__(destination.folder, sync_files=False, per_thread_copy_ahead=0)
        self.fs = _Files(destination)

    def storage_meta(self) -> None:
        """Equal states must give equal bytes, but torch would record the folder's path and a random id."""


class _Files(FileSystem):
    def __init__(self, destination: Destination) -> None:
        self._destination = destination

    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Any:
        is_data = Path(path).suffix == ".distcp"  # the index is renamed after it is written
        return self._destination.create(Path(path)) if is_data else super().create_stream(path, mode)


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
