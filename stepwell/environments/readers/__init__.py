"""One reader for each kind of source. Each gives records with their line numbers."""

from collections.abc import Iterator
from typing import Any

Records = Iterator[tuple[int, dict[str, Any]]]
