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
    """A team of one, unless a subclass says otherwise. Every member makes every call."""

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        """Every member's value, by rank."""
        return [value]

    def agree(self, work: Callable[[], T]) -> T:
        """Each member does `work` by itself. If one of them meets an error of ours, all raise it, and stay in step."""
        try:
            result, error = work(), None
        except StepwellError as raised:
            error = raised
        if first := next(filter(None, self.gather(error)), None):
            raise first
        return result

    def share(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """`work` on each item, with the members taking turns. All of them go through all the items."""
        parts = self.gather([work(item) for i, item in enumerate(items) if i % self.size == self.rank])
        return [parts[i % self.size][i // self.size] for i in range(sum(map(len, parts)))]

    @contextmanager
    def new_folder(self, target: Path) -> Iterator[Path]:
        """As `files.new_folder`, with one folder for all."""
        with ExitStack() as stack, files.reporting_a_full_disk(target):
            folder = self.gather(stack.enter_context(files.new_folder(target)) if self.rank == 0 else Path())[0]
            yield folder
            self.gather(None)
