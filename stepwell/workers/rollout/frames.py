"""Objects over a stream between two processes that trust each other."""

import pickle
import struct
from asyncio import StreamReader, StreamWriter
from typing import Any

_LENGTH = struct.Struct("!i")
"""As `multiprocessing.connection` frames its messages, so that a `Connection` can be the other end."""


def send_frame(writer: StreamWriter, value: Any) -> None:
    if not writer.is_closing():
        data = pickle.dumps(value)
        writer.write(_LENGTH.pack(len(data)) + data)


async def read_frame(reader: StreamReader) -> Any:
    """Raises `EOFError` or `OSError` once the other end is gone."""
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return pickle.loads(await reader.readexactly(length))
