"""The socket on which a generator takes the episode worker's requests."""

import asyncio
import secrets
from contextlib import closing, suppress
from functools import partial

from stepwell.workers.rollout.frames import read_frame, send_frame
from stepwell.workers.rollout.loop_thread import LoopThread
from stepwell.workers.rollout.protocol import Reply
from stepwell.workers.rollout.serving.address import GeneratorAddress
from stepwell.workers.rollout.serving.scheduler import Scheduler

_TOKEN_BYTES = 32


class GeneratorServer:
    """A client first sends the token. Then `(key, version, request)` asks, and `(key, None, None)` aborts."""

    def __init__(self, scheduler: Scheduler, host: str) -> None:
        self._scheduler, self._thread = scheduler, LoopThread("requests")
        self._server = self._thread.run(asyncio.start_server(self._serve, host, 0))
        self.address = GeneratorAddress(
            host, self._server.sockets[0].getsockname()[1], secrets.token_bytes(_TOKEN_BYTES)
        )

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        names: dict[int, int] = {}

        def answer(key: int, reply: Reply) -> None:
            names.pop(key, None)
            send_frame(writer, (key, reply))

        def deliver(key: int, reply: Reply) -> None:
            self._thread.loop.call_soon_threadsafe(answer, key, reply)

        with closing(writer), suppress(EOFError, OSError):
            if not secrets.compare_digest(await reader.readexactly(_TOKEN_BYTES), self.address.token):
                return
            while True:
                key, version, request = await read_frame(reader)
                if request:
                    names[key] = self._scheduler.submit(version, request, partial(deliver, key))
                elif key in names:
                    self._scheduler.abort(names.pop(key))
        for name in names.values():
            self._scheduler.abort(name)
