"""The safetensors format, as a stream that can be hashed. The library takes only a path, or copies all to `bytes`."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

_MAX_HEADER_BYTES = 10**8
"""The library's own limit."""
_DTYPES = {
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float64: "F64",
    torch.complex64: "C64",
    torch.float32: "F32",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
"""In the order of a file. The widest come first, so that each tensor is aligned."""


def raw_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor. After `Tensor.numpy`, its storage could never be resized again."""
    return np.from_dlpack(tensor.view(-1).view(torch.uint8)).data


def read_whole(tensor: Tensor) -> Iterable[Any]:
    return [tensor.view(-1).view(torch.uint8).numpy().data]


def write_safetensors(
    stream: BinaryIO,
    tensors: dict[str, Tensor],
    metadata: Mapping[str, str],
    read: Callable[[Tensor], Iterable[Any]] = read_whole,
) -> None:
    """Writes contiguous CPU tensors, as the bytes that `safetensors.torch.save` gives.

    It empties `tensors` as it goes, so that their memory is soon free for the next update.
    """
    order = list(_DTYPES)
    names = sorted(tensors, key=lambda name: (order.index(tensors[name].dtype), name))
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    stream.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        if (tensor := tensors.pop(name)).numel():
            for piece in read(tensor):
                stream.write(piece)


def read_safetensors(stream: BinaryIO, size: int) -> dict[str, Tensor]:
    """The tensors of a float32 file of `size` bytes, read straight into their memory. Empty for any other file."""
    tensors, end = {}, 0
    try:
        text = stream.read(min(int.from_bytes(stream.read(8), "little"), size, _MAX_HEADER_BYTES))
        header = json.loads(text)
        header.pop("__metadata__", None)
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, end = end, end + 4 * math.prod(entry["shape"])
            if (entry["dtype"], entry["data_offsets"]) != ("F32", [start, end]) or 8 + len(text) + end > size:
                return {}
            tensors[name] = torch.empty(entry["shape"], dtype=torch.float32)
            stream.readinto(raw_bytes(tensors[name]))  # type: ignore[attr-defined]
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError):  # a damaged header
        return {}
    return tensors if 8 + len(text) + end == size else {}
