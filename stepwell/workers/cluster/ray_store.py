"""Reaches the store's shards in their Ray actors. Arrays travel through Ray's shared memory, and readers map them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import ray
from ray.exceptions import ObjectLostError, ObjectStoreFullError, OutOfDiskError, RayActorError, RayError

from stepwell.dataplane.codec import Bytes
from stepwell.errors import DataLost, RunFailed

_NO_ROOM = (
    "Ray's object store is full. Give it more shared memory (in Docker: --shm-size), "
    "or free disk space for it to spill to."
)


class RayShards(list[Any]):
    """A `StoreShards` over the handles of actors that each host a `StoreWorker`."""

    def call(self, method: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        # No timeout here: the driver ends a store that stops answering, which ends this wait.
        try:
            outcomes = ray.get([self[n].call.remote(method, (argument,)) for n, argument in arguments.items()])
        except (ObjectStoreFullError, OutOfDiskError):
            raise RunFailed(_NO_ROOM) from None
        except RayError as error:
            raise DataLost("the store is gone" if isinstance(error, RayActorError) else "a transfer was lost") from None
        if first := next((outcome.error for outcome in outcomes if outcome.error), None):
            raise first
        return {n: outcome.result for n, outcome in zip(arguments, outcomes, strict=True)}

    def share(self, content: Bytes) -> "_RayRef":
        try:
            return _RayRef(ray.put(content))
        except (ObjectStoreFullError, OutOfDiskError):
            raise RunFailed(_NO_ROOM) from None


class _RayRef(NamedTuple):
    reference: Any

    def read(self) -> Bytes:
        try:
            content: Bytes = ray.get(self.reference)
        except ObjectLostError:
            raise DataLost("a value was lost with the worker that wrote it") from None
        return content
