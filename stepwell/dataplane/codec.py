"""A list of rows as one checksummed value. Nothing is pickled.

Layout, little-endian: "SWC" and a format byte; the header's length (u32); the xxh3-64 of all that
follows (u64); a JSON header, padded with spaces to a multiple of 16 bytes; the rows' bytes, back to back.
Arrays and tensors are jagged: the header lists each one's dtype and shape, or for the usual column of vectors one
dtype and their lengths. Other rows sit in the header as JSON.
"""

import importlib
import json
import math
import struct
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from stepwell.errors import DataLost, RunFailed

MAX_VALUE_BYTES = 2**30
_MAGIC = b"SWC\x01"
_PREFIX = struct.Struct("<4sIQ")
_ALIGNMENT = 16
_CHUNK_BYTES = 2**18
"""Bytes are hashed right after they are copied, this many at a time, while they are still in the core's cache."""
_JSON = json.JSONEncoder(separators=(",", ":"))
_PARSER = json.JSONDecoder()

Bytes = NDArray[np.uint8]


class Encoded:
    """A value that is not yet laid out, so that its one copy can go straight to where a store wants it."""

    def __init__(self, rows: Sequence[Any]) -> None:
        """Rows are all numpy arrays or all torch tensors, of numbers or booleans, or all JSON values such as text."""
        self._parts: Sequence[NDArray[Any]] = ()
        if lengths := _vector_lengths(rows):  # the usual column, at a third of the cost
            self._parts, dtype = rows, rows[0].dtype
            self._set_header(f'{{"vectors":["{_name_of(dtype)}",{lengths}]}}', sum(lengths) * dtype.itemsize)
            return
        header: dict[str, Any]
        if len(rows) and all(isinstance(row, np.ndarray) for row in rows):
            header = {"arrays": [(_name_of(row.dtype), row.shape) for row in rows]}
            self._parts = [row.ravel().view(np.uint8) for row in rows]
        elif len(rows) and (torch := sys.modules.get("torch")) and all(torch.is_tensor(row) for row in rows):
            header = {"tensors": [(str(row.dtype).removeprefix("torch."), tuple(row.shape)) for row in rows]}
            flat = (row.detach().cpu().resolve_conj().reshape(-1).contiguous() for row in rows if row.numel())
            self._parts = [row.as_strided(row.shape, (1,)).view(torch.uint8).numpy() for row in flat]
        else:
            header = {"json": list(rows)}
        self._set_header(_JSON.encode(header), sum(part.nbytes for part in self._parts))

    def write(self, into: Bytes) -> Bytes:
        view = into.data
        if body := self._joined():
            view[_PREFIX.size : self.size], checksum = body, xxhash.xxh3_64_intdigest(body)
        else:
            checksum = self._write_in_chunks(into)
        _PREFIX.pack_into(view, 0, _MAGIC, len(self._header), checksum)
        return into

    def _joined(self) -> bytes | None:
        """All that follows the prefix, if that is small. One more copy in the cache costs less than a call per row."""
        try:
            return b"".join([self._header, *self._parts]) if self.size <= _CHUNK_BYTES else None
        except TypeError:  # a row is not contiguous
            return None

    def _write_in_chunks(self, into: Bytes) -> int:
        """Writes all that follows the prefix, and returns its checksum."""
        view, checksum, end = into.data, xxhash.xxh3_64(), _PREFIX.size
        for part in (np.frombuffer(self._header, np.uint8), *self._parts):
            data = part.ravel().view(np.uint8)
            for at in range(0, len(data), _CHUNK_BYTES):
                chunk = data[at : at + _CHUNK_BYTES]
                start, end = end, end + len(chunk)
                into[start:end] = chunk
                checksum.update(view[start:end])
        return checksum.intdigest()

    def _set_header(self, text: str, row_bytes: int) -> None:
        self._header = text.encode() + b" " * (-len(text) % _ALIGNMENT)
        self.size = _PREFIX.size + len(self._header) + row_bytes


def _vector_lengths(rows: Sequence[Any]) -> list[int] | None:
    """The rows' lengths if all are one-dimensional arrays of one dtype, and otherwise None."""
    dtype = getattr(rows[0], "dtype", None) if len(rows) else None
    lengths = [len(row) for row in rows if type(row) is np.ndarray and row.dtype == dtype and row.ndim == 1]
    return lengths if len(lengths) == len(rows) else None


@cache
def _name_of(dtype: np.dtype[Any]) -> str:
    if dtype.kind not in "biufc":
        raise TypeError(f"arrays of {dtype} can't be stored")
    return dtype.str


def check_size(value: Encoded, name: str) -> Encoded:
    if value.size > MAX_VALUE_BYTES:
        raise RunFailed(
            f"{name} has {value.size / 2**30:.1f} GiB, and one group's column may have {MAX_VALUE_BYTES >> 30}. "
            "Make the groups or their rows smaller."
        )
    return value


def encode(rows: Sequence[Any]) -> bytes:
    value = Encoded(rows)
    return value.write(np.empty(value.size, np.uint8)).tobytes()


def decode(value: bytes | Bytes, name: str) -> list[Any]:
    """The inverse of `encode`. Arrays and tensors are views of `value`, for reading only. `name` is for the error."""
    view = memoryview(value).toreadonly()
    if len(view) < _PREFIX.size:
        raise DataLost(f"{name} is cut short")
    magic, header_size, checksum = _PREFIX.unpack_from(view)
    body = view[_PREFIX.size :]
    if magic != _MAGIC or xxhash.xxh3_64_intdigest(body) != checksum:
        raise DataLost(f"{name} is cut short, too long or damaged: its checksum does not match")
    try:
        ((kind, items),) = _PARSER.raw_decode(str(body[:header_size], "utf-8"))[0].items()
        rows, end = (list(items), header_size) if kind == "json" else _unpack(kind, items, body, header_size)
    except (ValueError, TypeError, AttributeError, KeyError, OverflowError, RuntimeError):
        raise DataLost(f"{name} is damaged: its header does not describe its bytes") from None
    if end != len(body):
        raise DataLost(f"{name} is damaged: it is not as long as its header says")
    return rows


def _unpack(kind: str, items: list[Any], body: memoryview, offset: int) -> tuple[list[Any], int]:
    if kind == "vectors":
        dtype, lengths = items
        if min(lengths) < 0:
            raise ValueError(lengths)
        ends = list(accumulate(lengths, initial=0))
        flat = np.frombuffer(body, dtype, ends[-1], offset)
        return [flat[start:end] for start, end in pairwise(ends)], offset + flat.nbytes
    read, rows = {"arrays": np.frombuffer, "tensors": _tensor_from}[kind], []
    for dtype, shape in items:
        if min(shape, default=0) < 0:
            raise ValueError(shape)
        rows.append(read(body, dtype, math.prod(shape), offset).reshape(shape))  # type: ignore[operator]
        offset += rows[-1].nbytes
    return rows, offset


def _tensor_from(body: memoryview, dtype: str, count: int, offset: int) -> Any:
    torch = importlib.import_module("torch")  # only for a column of tensors: numpy has no bfloat16
    if count == 0:
        return torch.empty(0, dtype=getattr(torch, dtype))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch has no read-only tensors
        tensor = torch.frombuffer(body, dtype=getattr(torch, dtype), count=count, offset=offset)
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor
