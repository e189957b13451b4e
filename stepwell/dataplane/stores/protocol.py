"""What the data plane asks of a store."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from stepwell.dataplane.codec import Bytes, Encoded


class Store(Protocol):
    """A worker's connection to the store. Until it is opened, it can be sent to other processes."""

    def open(self, address: str, previous: "Store | None") -> "Store":
        """`address` is this worker's own. Reuses the `previous` connection if it is still valid, or closes it."""

    def put(self, parts: Iterable[Mapping[str, Encoded]], *, by_reference: bool = False) -> None:
        """A key is written once: a second write raises `AlreadyWritten`. A full store raises `StoreFull`.

        Each part takes one call to the shards, and may still travel while the next is made.
        A value put `by_reference` may stay with the writer and be lost with it. That saves a copy between nodes.
        """

    def get(self, keys: Sequence[str]) -> Iterator[tuple[str, Bytes]]:
        """Each key and its value, roughly in order. Raises `DataLost` if any key is missing.

        Only a few buffers are fetched ahead of the caller.
        """
