"""The safetensors format, as a stream that can be hashed. The library takes only a path, or copies all to `bytes`."""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
import xxhash
from torch import Tensor

from stepwell.workers.training.tensors import to_raw

_PIECE_BYTES = 2**22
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


def read_and_hash(path: Path) -> tuple[dict[str, Tensor], str] | None:
    """The tensors of a float32 file and its `file_digest`, in one pass. None if it is not such a file."""
    tensors, digest = {}, xxhash.xxh3_128()
    try:
        with path.open("rb") as file:
            size, length = path.stat().st_size, file.read(8)
            text = file.read(min(int.from_bytes(length, "little"), _MAX_HEADER_BYTES))
            digest.update(length + text)
            start, header = file.tell(), json.loads(text)
            header.pop("__metadata__", None)
            for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
                end = file.tell() + 4 * math.prod(entry["shape"])
                if (entry["dtype"], entry["data_offsets"]) != ("F32", [file.tell() - start, end - start]) or end > size:
                    return None
                tensors[name] = torch.empty(entry["shape"], dtype=torch.float32)
                raw = to_raw(name, tensors[name]).data.data
                for piece in (raw[at : at + _PIECE_BYTES] for at in range(0, len(raw), _PIECE_BYTES)):
                    file.readinto(piece)
                    digest.update(piece)
                    if hasattr(os, "posix_fadvise"):  # so that the kernel's cache reuses a few pages
                        os.posix_fadvise(file.fileno(), 0, file.tell(), os.POSIX_FADV_DONTNEED)
            return (tensors, digest.hexdigest()) if file.tell() == size else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError):  # a damaged header
        return None
