"""Weights straight from the trainer's rank 0 to every generator, over a process group of their own."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from stepwell.dataplane.weights import Version
from stepwell.errors import DataLost
from stepwell.workers.training.process_group import listen, use_interface_of

BUCKET_BYTES = 64 * 2**20
_ALIGNMENT = 16


class Broadcast:
    """One rank of the broadcast. A header lists each bucket's tensors, and an empty list ends the version."""

    def __init__(self, address: str, timeout_s: float) -> None:
        self._address, self._timeout = address, timedelta(seconds=timeout_s)
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._store: TCPStore | None = None
        self._group: Any = None

    def host(self) -> tuple[str, int]:
        """Called on the sender. Returns the rendezvous address and port."""
        self._store = listen(self._address)
        return self._address, self._store.port

    def join(self, rendezvous: tuple[str, int], rank: int, size: int) -> None:
        use_interface_of(self._address)
        library: Any = distributed
        try:
            self._store = self._store or TCPStore(*rendezvous, timeout=self._timeout)
            backend = library.ProcessGroupNCCL if self._device.type == "cuda" else library.ProcessGroupGloo
            self._group = backend(self._store, rank, size, self._timeout)
        except RuntimeError as error:
            raise self._abort(error) from None

    def send(self, version: Version, tensors: Iterable[tuple[str, Tensor]]) -> None:
        for bucket in _buckets(tensors):
            self._send_bucket(version, bucket)
        self._send_bucket(version, [])

    def receive(self, version: Version) -> Iterator[tuple[str, Tensor]]:
        while True:
            size = self._broadcast(torch.zeros(1, dtype=torch.long, device=self._device))
            text = self._broadcast(self._empty(int(size)))
            header = json.loads(text.cpu().numpy().tobytes())
            if Version(**header["version"]) != version:
                raise self._abort(f"it carries {header['version']}, not {version}")
            if not header["tensors"]:
                return
            data = self._broadcast(self._empty(header["bytes"]))
            for name, dtype, shape, start in header["tensors"]:
                kind = getattr(torch, dtype)
                yield name, data[start : start + math.prod(shape) * kind.itemsize].view(kind).view(shape)

    def _send_bucket(self, version: Version, bucket: list[tuple[str, Tensor]]) -> None:
        entries, end = [], 0
        for name, tensor in bucket:
            entries.append((name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), end))
            end += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        text = json.dumps({"version": asdict(version), "tensors": entries, "bytes": end}).encode()
        self._broadcast(torch.tensor([len(text)], device=self._device))
        self._broadcast(torch.frombuffer(bytearray(text), dtype=torch.uint8).to(self._device))
        if bucket:
            data = self._empty(end)
            for (_, tensor), (*_, start) in zip(bucket, entries, strict=True):
                data[start : start + tensor.nbytes].view(tensor.dtype).copy_(tensor.flatten())
            self._broadcast(data)

    def _broadcast(self, tensor: Tensor) -> Tensor:
        if self._group is None:
            raise DataLost("the weight broadcast broke earlier")
        try:
            self._group.broadcast(tensor, 0).wait()
        except RuntimeError as error:
            raise self._abort(error) from None
        return tensor

    def _empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def _abort(self, cause: object) -> DataLost:
        """Closes the group's connections, which frees the ranks that wait for this one. Returns the error to raise."""
        if self._group is not None:
            self._group.abort()
        self._group = self._store = None
        return DataLost(f"the weight broadcast broke: {str(cause).splitlines()[0][:200]}")


def _buckets(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[list[tuple[str, Tensor]]]:
    bucket: list[tuple[str, Tensor]] = []
    size = 0
    for name, tensor in tensors:
        bucket.append((name, tensor))
        if (size := size + tensor.nbytes) >= BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
