"""The ranks' process groups.

Data is the outermost dimension, then context, then tensor.

One rule makes every layout's gradient right. Each reply token is scored by exactly one rank, and the backward
pass of each collective is its adjoint. So whatever several ranks hold, its gradient is the sum of theirs.
"""

from functools import cache

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import init_device_mesh

from stepwell.configs.policy import ParallelConfig
from stepwell.workers.training.collectives import ensure_process_group


class Mesh:
    def __init__(self, parallel: ParallelConfig, device: str) -> None:
        data, context, tensor = parallel.data, parallel.context, parallel.tensor
        self.parallel = parallel
        self.world = init_device_mesh(device, (parallel.ranks,))
        self.weights = init_device_mesh(device, (data * context, tensor), mesh_dim_names=("shard", "tensor"))
        self.tensor = self.weights.get_group("tensor")
        self.context = init_device_mesh(device, (data, context, tensor)).get_group(1)
        self.replica = init_device_mesh(device, (data, context * tensor)).get_group(1)

    @property
    def row_parts(self) -> int:
        """Into how many equal parts a row's tokens are split between the layers."""
        return self.parallel.context * (self.parallel.tensor if self.parallel.sequence else 1)


def join_mesh(parallel: ParallelConfig, device: torch.device) -> Mesh:
    """The mesh for this layout. All ranks call this together."""
    if device.type == "cuda":
        torch.cuda.init()  # or the mesh would pick a GPU by rank
    ensure_process_group(parallel.ranks, device)
    return _mesh(parallel, device.type, dist.group.WORLD)


@cache
def _mesh(parallel: ParallelConfig, device: str, world: ProcessGroup) -> Mesh:
    """Cached, because process groups last as long as the default group does."""
    return Mesh(parallel, device)
