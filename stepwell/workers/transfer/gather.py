"""Joining the ranks' shards into whole weights. All ranks of the default process group make each call together.

Each rank writes its blocks into zeros, cast as they are copied, and the ranks' buffers are summed. That works in
place and for any layout. The sum is of integers: one of floats would turn -0.0 into 0.0.
"""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from stepwell.workers.transfer.buckets import Bucket, padded_bytes
from stepwell.workers.transfer.shards import Shard, Shards


def write_own_blocks(shard: Shard, whole: Tensor) -> None:
    """Leaves the other ranks' elements as they are."""
    for block in shard.owned:
        whole[block.slices].copy_(block.values)


def gather_bucket(bucket: Bucket, shards: Shards, memory: Tensor, *, everywhere: bool) -> None:
    """Afterwards rank 0 has the bucket in `memory`. The others have it only with `everywhere`."""
    data = bucket.data(memory)
    if _has_peers():
        data.zero_()
    for name, whole in bucket.views(memory):
        write_own_blocks(shards[name], whole)
    if _has_peers() and everywhere:
        dist.all_reduce(data.view(torch.int32))
    elif _has_peers():
        dist.reduce(data.view(torch.int32), 0)


def whole_weights(shards: Shards, dtype: torch.dtype, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    return ((name, whole_weight(shard, dtype, device)) for name, shard in shards.items())


def whole_weight(shard: Shard, dtype: torch.dtype, device: torch.device) -> Tensor:
    """On every rank. It may be the rank's own tensor."""
    if not _has_peers() and len(shard.owned) == 1:
        return shard.owned[0].values.to(dtype)
    words = torch.zeros(padded_bytes(shard.shape, dtype) // 4, dtype=torch.int32, device=device)
    whole = words.view(dtype)[: shard.shape.numel()].view(shard.shape)
    write_own_blocks(shard, whole)
    if _has_peers():
        dist.all_reduce(words)
    return whole


def _has_peers() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1
