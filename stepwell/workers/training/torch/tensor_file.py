"""The safetensors format, written to a stream. The library writes only to a path, or copies everything to `bytes`."""

import json
from collections.abc import Mapping
from typing import BinaryIO

import torch
from torch import Tensor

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


def write_safetensors(stream: BinaryIO, tensors: dict[str, Tensor], metadata: Mapping[str, str]) -> None:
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
            stream.write(tensor.view(-1).view(torch.uint8).numpy().data)
