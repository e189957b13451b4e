"""Live CPU tensors, lent to a checkpoint's writer. Only those still unwritten when they are to change are copied."""

import threading
import weakref
from collections.abc import Iterator, Mapping

from torch import Tensor

from stepwell.workers.training.torch.tensor_file import raw_bytes

_PIECE_BYTES = 2**21


class Loan:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lent: list[weakref.ref[Tensor]] = []

    def lend(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Aliases, which keep today's values if they are read with `read`. Drop each once it is written."""
        aliases = {name: tensors[name].detach().contiguous() for name in sorted(tensors)}
        self._lent += map(weakref.ref, aliases.values())
        return aliases

    def read(self, alias: Tensor) -> Iterator[bytes]:
        """In copied pieces, so that `recall` never waits for the disk."""
        for start in range(0, alias.nbytes, _PIECE_BYTES):
            with self._lock:
                piece = raw_bytes(alias)[start : start + _PIECE_BYTES].tobytes()
            yield piece

    def recall(self) -> None:
        """After this the tensors may change. It begins with the last to be written, while the writer goes on."""
        while self._lent:
            if (alias := self._lent.pop()()) is not None:
                copy = alias.clone()
                with self._lock:
                    alias.data = copy
