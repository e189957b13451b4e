"""The episode worker's connection to one generator, which outlives that generator."""

import asyncio
from contextlib import closing, suppress
from itertools import count

from stepwell.dataplane.weights import Version
from stepwell.workers.rollout.frames import read_frame, send_frame
from stepwell.workers.rollout.protocol import Reply, TurnRequest
from stepwell.workers.rollout.serving.address import GeneratorAddress

_RETRY_S = 0.5
_CONNECT_S = 10


class GeneratorClient:
    """A request waits until it is answered. Whatever a lost generator left open goes to its replacement."""

    def __init__(self) -> None:
        self._keys = count()
        self._open: dict[int, tuple[Version, TurnRequest, asyncio.Future[Reply]]] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._connection: tuple[GeneratorAddress, asyncio.Task[None]] | None = None
        self.failed_attempts = 0
        """Attempts in a row at which the generator could not be reached."""

    def connect(self, address: GeneratorAddress) -> None:
        if self._connection and self._connection[0] == address:
            return
        if self._connection:
            self._connection[1].cancel()
        self._connection, self.failed_attempts = (address, asyncio.create_task(self._listen(address))), 0

    async def generate(self, version: Version, request: TurnRequest) -> Reply:
        key, reply = next(self._keys), asyncio.Future[Reply]()
        self._open[key] = version, request, reply
        self._send(key, version, request)
        try:
            return await reply
        finally:
            if self._open.pop(key, None):
                self._send(key, None, None)

    def _send(self, *message: object) -> None:
        if self._writer:
            send_frame(self._writer, message)

    async def _listen(self, address: GeneratorAddress) -> None:
        while True:
            with suppress(EOFError, OSError):
                connecting = asyncio.open_connection(address.host, address.port)
                reader, self._writer = await asyncio.wait_for(connecting, _CONNECT_S)
                self.failed_attempts = 0
                with closing(self._writer):
                    self._writer.write(address.token)
                    for key, (version, request, _) in self._open.items():
                        self._send(key, version, request)
                    while True:
                        key, reply = await read_frame(reader)
                        if (asked := self._open.pop(key, None)) and not asked[2].done():
                            asked[2].set_result(reply)
            self.failed_attempts += 1
            await asyncio.sleep(_RETRY_S)
