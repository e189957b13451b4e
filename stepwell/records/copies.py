"""A second copy of each journal record, from which a damaged or deleted one is restored.

It is one file with a line per record: the record's path in the run folder, a space, and its bytes. It is not synced.
What a crash tears fails its checksum, and the next driver adds it again.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stepwell.errors import RunFailed
from stepwell.records import files

WITHDRAWN = b"withdrawn\n"
"""Stands in place of a record's bytes when a repair has taken the record back. Earlier copies then don't count."""


class Copies:
    def __init__(self, run_folder: Path) -> None:
        self._folder, self.file = run_folder, run_folder / "journal/copies.log"

    def add(self, record_file: Path, raw: bytes) -> None:
        with suppress(OSError, RunFailed):  # the record itself is safe, and its step must not fail now
            self.file.parent.mkdir(exist_ok=True)
            if self.file.exists() and self.file.stat().st_nlink > 1:  # `cp -al` has given it to another run too
                files.copy_file(self.file, self.file)
            with self.file.open("ab", buffering=0) as stream:
                # The line break in front ends a torn line.
                stream.write(b"\n%s %s" % (bytes(record_file.relative_to(self._folder)), raw))

    def __iter__(self) -> Iterator[tuple[str, bytes]]:
        """Each line's path and bytes, unchecked. Of two lines for one path, the later one counts."""
        with suppress(FileNotFoundError), self.file.open("rb") as lines:
            for line in lines:
                name, _, raw = line.partition(b" ")
                if raw:
                    yield name.decode(errors="replace"), raw
