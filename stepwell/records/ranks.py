"""Several processes that write or check one folder together."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from stepwell.errors import StepwellError
from stepwell.records import files

T = TypeVar("T")
R = TypeVar("R")


class Ranks:
    """Collectives over a process group. This base class is a group of one. Every rank must make every call."""

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        """An all-gather: every rank's value, in order."""
        return [value]

    def agree(self, work: Callable[[], T]) -> T:
        """Each rank does `work`. If one raises a `StepwellError`, all raise it, so that none hangs in a collective."""
        try:
            result, error = work(), None
        except StepwellError as raised:
            error = raised
        if first := next(filter(None, self.gather(error)), None):
            raise first
        return result

    def share(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Maps `work` over the items, round-robin by rank. Each rank iterates all items, and gets all results."""
        parts = self.gather([work(item) for i, item in enumerate(items) if i % self.size == self.rank])
        return [parts[i % self.size][i // self.size] for i in range(sum(map(len, parts)))]

    @contextmanager
    def new_folder(self, target: Path) -> Iterator[Path]:
        """As `files.new_folder`, with one folder for all."""
        with ExitStack() as stack, files.reporting_a_full_disk(target):
            folder = self.gather(stack.enter_context(files.new_folder(target)) if self.rank == 0 else Path())[0]
            yield folder
            self.gather(None)
