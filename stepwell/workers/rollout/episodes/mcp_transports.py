"""The MCP SDK's two transports, each with a limit on the size of a message."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx2
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from stepwell.configs.env import McpServerConfig
from stepwell.environments.commands import resolve_command
from stepwell.processes import stdio_guard
from stepwell.processes.stdio_guard import MAX_MESSAGE_BYTES

_CONNECT_S = 30
_REFUSALS = (401, 403, 408, 429)


class MessageTooLarge(httpx2.RequestError):
    """As a `RequestError`, it fails its own request alone."""


@asynccontextmanager
async def by_command(key: str, config: McpServerConfig, on_stderr: Callable[[bytes], None]) -> AsyncIterator[Any]:
    command = resolve_command(config.command, f"{key}.command", config.cwd, config.env.get("PATH"))
    parameters = StdioServerParameters(
        command=sys.executable,
        args=["-P", "-m", stdio_guard.__name__, *command],
        env={**os.environ, **config.env},
        cwd=config.cwd,
    )
    loop, (reader, writer) = asyncio.get_running_loop(), os.pipe()
    os.set_blocking(reader, False)

    def forward() -> None:
        with suppress(OSError):
            on_stderr(chunk := os.read(reader, 2**20))
            os.write(2, chunk)

    loop.add_reader(reader, forward)
    with os.fdopen(writer, "w") as stderr:
        try:
            async with stdio_client(parameters, stderr) as streams:
                yield streams
        finally:
            loop.remove_reader(reader)
            forward()
            os.close(reader)


@asynccontextmanager
async def by_url(config: McpServerConfig, is_open: Callable[[], bool]) -> AsyncIterator[Any]:
    """Until `is_open`, an HTTP error may be how an older server declines the newest protocol."""

    async def check(response: httpx2.Response) -> None:
        request, status = response.request, response.status_code
        if request.method != "POST":
            return
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _Bounded(response.stream)
        # The SDK makes a protocol error of any other status, and the model would be told that its call was wrong.
        is_about_the_call = status in (307, 308, 413) or (status == 404 and MCP_SESSION_ID in request.headers)
        is_failure = status >= 300 and not is_about_the_call and (is_open() or status >= 500)
        if status in _REFUSALS or (is_failure and b'"jsonrpc"' not in await response.aread()):
            raise httpx2.TransportError(f"HTTP {status} {response.reason_phrase}")

    assert config.url
    async with (
        httpx2.AsyncClient(
            headers={"Accept-Encoding": "identity", **config.headers},  # so that the limit counts what is held
            timeout=httpx2.Timeout(None, connect=_CONNECT_S),
            # Servers commonly drop a connection after 5 idle seconds, and a request sent just then would fail.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=2),
            event_hooks={"response": [check]},
            trust_env=httpx2.URL(config.url).host not in ("localhost", "127.0.0.1", "::1"),
        ) as client,
        streamable_http_client(
            config.url, http_client=client, max_sse_event_size=2 * MAX_MESSAGE_BYTES, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > MAX_MESSAGE_BYTES:
                raise MessageTooLarge(f"a message past the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
