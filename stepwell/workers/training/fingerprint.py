"""The hash that identifies a model's trained weights. All ranks compute it together.

Journals hold these values, so neither kind may ever change.
"""

import math
from collections.abc import Iterator

import torch
import xxhash
from torch import Tensor

from stepwell.dataplane.weights import FingerprintKind
from stepwell.records.ranks import Ranks
from stepwell.workers.training.tensors import to_raw
from stepwell.workers.transfer.gather import whole_weights
from stepwell.workers.transfer.shards import Box, Shards

_CHUNK = {"cpu": 2**16, "cuda": 2**21}
"""Elements mixed at once: what a core's cache holds, or enough to keep a GPU busy. Each takes up to 32 bytes."""
_MASK = 2**64 - 1
_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
"""SplitMix64's constants."""


def fastest_kind(ranks: Ranks, shards: Shards) -> FingerprintKind:
    """It goes by where the weights lie, which with `policy.cpu_offload` is not where they compute."""
    on_cpu = all(block.values.is_cpu for shard in shards.values() for block in shard.blocks)
    return "xxh3" if ranks.size == 1 and on_cpu else "sum"


def fingerprint(shards: Shards, kind: FingerprintKind, ranks: Ranks, device: torch.device) -> str:
    """Depends on every name and every bit, and not on the layout."""
    if kind == "sum":
        return f"{sum(ranks.gather(_sum_of_own_elements(shards))) & _MASK:016x}"
    weights = whole_weights(shards, torch.float32, device)
    digests = ranks.share(lambda item: item[0].encode() + xxhash.xxh3_128_digest(to_raw(*item).data.data), weights)
    return xxhash.xxh3_64_hexdigest(b"".join(digests))


def _sum_of_own_elements(shards: Shards) -> int:
    """Sums wrap around, so their order does not matter. Only the total leaves the device."""
    totals: dict[torch.device, Tensor] = {}
    for name, shard in shards.items():
        seed = xxhash.xxh3_64_intdigest(name.encode())
        for box, values, _ in shard.owned:
            for part, chunk in _chunks(box, values, _CHUNK[values.device.type]):
                mixed = _mix(_states(seed, shard.shape, part, chunk.device).bitwise_xor_(chunk.view(torch.int32)))
                totals[chunk.device] = mixed.sum() + totals.get(chunk.device, 0)
    return sum(map(int, totals.values()))


def _chunks(box: Box, values: Tensor, size: int) -> Iterator[tuple[Box, Tensor]]:
    if values.numel() <= size:
        yield box, values
        return
    dim = next(dim for dim, span in enumerate(box) if len(span) > 1)
    rows = max(1, size * len(box[dim]) // values.numel())
    for i, part in enumerate(values.split(rows, dim)):
        yield from _chunks((*box[:dim], box[dim][i * rows :][:rows], *box[dim + 1 :]), part, size)


def _states(seed: int, shape: torch.Size, box: Box, device: torch.device) -> Tensor:
    """`seed + index * _GAMMA` for each element of the box, with its index in the whole weight, flattened."""
    states = torch.full((), _signed(seed), device=device)
    for dim, span in enumerate(box):
        step = _signed(math.prod(shape[dim + 1 :]) * _GAMMA)
        states = states[..., None] + torch.arange(span.start, span.stop, device=device).mul_(step)
    return states


def _mix(states: Tensor) -> Tensor:
    """In place, and one to one: a change of one element always changes the sum."""
    for factor in (_FIRST, _SECOND):
        states.mul_(_signed(factor))
        states.bitwise_xor_((states >> 32).bitwise_and_(2**32 - 1))  # torch's shift keeps the sign
    return states


def _signed(number: int) -> int:
    """The int64 with the same low 64 bits."""
    return ((number + 2**63) & _MASK) - 2**63
