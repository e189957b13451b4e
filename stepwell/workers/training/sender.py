"""A trainer rank's end of every direct route to the generators. All ranks make each call together."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from stepwell.errors import DataLost
from stepwell.records.ranks import Ranks
from stepwell.workers.training.process_group import listen, use_interface_of
from stepwell.workers.transfer.broadcast import Broadcast
from stepwell.workers.transfer.buckets import Bucket, Manifest, arena_bytes
from stepwell.workers.transfer.gather import gather_bucket, write_own_blocks
from stepwell.workers.transfer.ipc import Arena, IpcListener, IpcSender
from stepwell.workers.transfer.pinned import synchronize
from stepwell.workers.transfer.routes import BroadcastRoute, Endpoints, IpcRoute, SharedMemoryRoute
from stepwell.workers.transfer.shards import Shards
from stepwell.workers.transfer.shared_memory import Segment, matrices_together, seal, segment_bytes, unseal


class _InFlight(NamedTuple):
    bucket: Bucket
    waits: list[Callable[[], None]]


class WeightSender:
    def __init__(self, ranks: Ranks, device: torch.device, dtype: torch.dtype) -> None:
        self._ranks, self._device, self._dtype = ranks, device, dtype
        self._segment: Segment | None = None
        self._holds_parameters = False
        self._listener: IpcListener | None = None
        self._store: TCPStore | None = None
        self._links: list[IpcSender | Broadcast] = []
        self._has_ipc = False
        """Whether any rank has a receiver on its own device."""
        self._kept_arena: Arena | None = None
        """torch never frees CUDA memory that a lost receiver had a handle of, so that arena serves from then on."""

    def share(self, version: str, shards: Shards, movable: Iterable[tuple[str, Tensor]] = ()) -> SharedMemoryRoute:
        """Every version goes into the same segment, since new pages take longer to get than to fill.

        `movable` parameters move into the segment where they can, and later versions then take no copy of them.
        From then on, call `revoke` before changing one.
        """
        ranks, manifest = self._ranks, Manifest.of(version, matrices_together(shards), self._dtype)
        if self._segment is None:
            created = ranks.agree(lambda: None if ranks.rank else Segment.create(segment_bytes(manifest)))
            path = ranks.gather(created.path if created else "")[0]
            self._segment = ranks.agree(lambda: created or Segment(path, writable=True))
        unseal(self._segment)
        parameters = dict(movable if ranks.size == 1 else ())
        for name, place in manifest.as_one_bucket().views(self._segment.memory):
            if (parameter := parameters.get(name)) is None or not _fits(parameter, place):
                write_own_blocks(shards[name], place)
            elif parameter.data_ptr() != place.data_ptr():
                parameter.data, self._holds_parameters = self._segment.alias(place).copy_(parameter.data), True
        ranks.gather(None)
        if ranks.rank == 0:
            seal(self._segment, manifest)
        return ranks.gather(SharedMemoryRoute(self._segment.path))[0]

    def revoke(self) -> None:
        """Tells generators that the shared version is gone, if the parameters are what they read."""
        if self._segment and self._holds_parameters:
            unseal(self._segment)

    def listen(self, address: str, *, ipc: bool, broadcast: bool) -> Endpoints:
        """Drops the earlier links. Returns where receivers find this rank, without waiting for them."""
        self._close()
        use_interface_of(address)
        self._has_ipc, self._listener = ipc, IpcListener() if ipc else None
        self._store = listen(address) if broadcast and self._ranks.rank == 0 else None
        return Endpoints(
            IpcRoute(self._listener.name) if self._listener else None,
            (address, self._store.port) if self._store else None,
        )

    def join_broadcast(self, route: BroadcastRoute) -> None:
        """The receivers must join meanwhile."""
        if self._store:
            self._links.append(Broadcast(route, self._device, self._store))

    def send(self, version: str, shards: Shards) -> None:
        """Gathers each bucket while the one before it travels. The receivers must receive meanwhile."""
        if self._listener:
            self._links, self._listener = [*self._links, *self._listener.accept_all()], None
        manifest = Manifest.of(version, shards, self._dtype)
        waiting = deque(manifest.buckets())
        arena = self._kept_arena or Arena(arena_bytes(waiting), self._device, is_shared=self._has_ipc)
        try:
            self._ranks.agree(partial(self._begin, manifest, arena))
            self._stream(waiting, shards, arena)
        except DataLost:
            self._kept_arena = arena if self._has_ipc else None
            self._close()
            raise

    def _begin(self, manifest: Manifest, arena: Arena) -> None:
        for link in self._links:
            link.begin(manifest, arena)

    def _stream(self, waiting: deque[Bucket], shards: Shards, arena: Arena) -> None:
        try:
            self._pipeline(waiting, shards, arena)
        except DataLost:
            self._close()
            for bucket in waiting:  # the other ranks go on gathering, and would hang without this one
                gather_bucket(bucket, shards, arena.memory, everywhere=self._has_ipc)
            raise

    def _pipeline(self, waiting: deque[Bucket], shards: Shards, arena: Arena) -> None:
        in_flight: deque[_InFlight] = deque()
        while waiting or in_flight:
            if waiting and not any(waiting[0].overlaps(each.bucket) for each in in_flight):
                bucket = waiting.popleft()
                gather_bucket(bucket, shards, arena.memory, everywhere=self._has_ipc)
                in_flight.append(_InFlight(bucket, [link.send(bucket.data(arena.memory)) for link in self._links]))
            else:
                for wait in in_flight.popleft().waits:
                    wait()
        synchronize(self._device)

    def _close(self) -> None:
        while self._links:
            self._links.pop().close()


def _fits(parameter: Tensor, place: Tensor) -> bool:
    """Whether the parameter would be the same in every way but its address. A DTensor is no `nn.Parameter` by type."""
    is_plain = type(parameter) is nn.Parameter and parameter.numel() > 0 and parameter.is_contiguous()
    return is_plain and (parameter.device, parameter.dtype, parameter.shape) == (place.device, place.dtype, place.shape)
