"""Weights in safetensors files, of which a slice can be read alone."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

Index = EllipsisType | tuple[slice, ...]

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class StoredTensor:
    """Reads only the rows that a slice takes. safetensors reads the whole tensor for a slice, or maps the file."""

    def __init__(self, path: Path, opened: Any, key: str, offset: int) -> None:
        self._path, self._opened, self._key, self._offset = path, opened, key, offset
        described = opened.get_slice(key)
        self.shape: list[int] = described.get_shape()
        self._dtype = _FLOATS.get(described.get_dtype())

    def __getitem__(self, index: Index) -> Tensor:
        spans = _spans(self.shape, index)
        if not (self._dtype and spans and 0 < len(spans[0]) < self.shape[0]):
            whole: Tensor = self._opened.get_tensor(self._key)
            return whole[index]
        row_bytes = math.prod(self.shape[1:]) * self._dtype.itemsize
        rows = torch.empty(len(spans[0]) * row_bytes, dtype=torch.uint8)
        with self._path.open("rb") as file:
            file.seek(self._offset + spans[0].start * row_bytes)
            if file.readinto(rows.numpy().data) != len(rows):
                raise OSError(f"{self._path} ends within {self._key}")
        return rows.view(self._dtype).view(-1, *self.shape[1:])[:, *_slices(spans[1:])]


class StackedExperts:
    """A layer's experts as the one tensor that transformers has, from files that hold each expert's weights apart.

    `parts` has, for each of an expert's weights, that of every expert. An expert's are joined by rows.
    """

    def __init__(self, parts: Sequence[Sequence[StoredTensor]]) -> None:
        self._parts = parts
        self.shape = [len(parts[0]), sum(part[0].shape[0] for part in parts), *parts[0][0].shape[1:]]

    def __getitem__(self, index: Index) -> Tensor:
        experts, rows, *rest = _spans(self.shape, index)
        pieces, first = [], 0
        for part in self._parts:
            count = part[0].shape[0]
            if taken := range(max(rows.start - first, 0), min(rows.stop - first, count)):
                pieces.append(torch.stack([part[expert][_slices([taken, *rest])] for expert in experts]))
            first += count
        return torch.cat(pieces, dim=1)


def stored_tensors(path: Path, opened: Any) -> dict[str, StoredTensor]:
    """`opened` is `safe_open` of `path`, which has checked the header."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    return {
        key: StoredTensor(path, opened, key, start + header[key]["data_offsets"][0]) for key in opened.offset_keys()
    }


def _spans(shape: Sequence[int], index: Index) -> list[range]:
    slices = index if isinstance(index, tuple) else ()
    return [range(size)[slices[dim]] if dim < len(slices) else range(size) for dim, size in enumerate(shape)]


def _slices(spans: Sequence[range]) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in spans)
