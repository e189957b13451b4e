"""One session with an MCP server, and for a `command`, one process."""

import asyncio
import json
import time
from contextlib import AsyncExitStack
from typing import Any

from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from stepwell.configs.env import McpServerConfig
from stepwell.configs.secrets import redact
from stepwell.workers.rollout.episodes.mcp_transports import by_command, by_url

_TAIL = 2000
_MAX_PAGES = 1000


class ConnectionLost(Exception):
    """The server gave no answer, and will give none. The cause, if any, is the transport's own error."""


class SessionExpired(ConnectionLost):
    """The server no longer knows the session, and did not run the call."""


class Connection:
    """The SDK's client must be entered and left by one task, so it lives in a task of its own."""

    def __init__(self, key: str, config: McpServerConfig, startup_s: float) -> None:
        self._key, self._config, self._startup_s = key, config, startup_s
        self._client: Client | None = None
        self._stderr, self._failure = b"", "the connection was closed"
        self._settled, self._closing = asyncio.Event(), asyncio.Event()
        self._ping: asyncio.Task[bool] | None = None
        self._pinged_at = self._stalled_s = 0.0
        self._deadline: asyncio.Timeout | None = None
        self.ended = asyncio.create_task(self._live())

    @property
    def is_usable(self) -> bool:
        return not self._closing.is_set()

    @property
    def stalled_s(self) -> float:
        """How long pings have waited in all."""
        return self._stalled_s + (time.monotonic() - self._pinged_at if self._ping else 0)

    async def wait_until_open(self) -> None:
        await self._settled.wait()
        if not self._client:
            raise ConnectionLost(await self.describe_end())

    async def list_tools(self) -> list[types.Tool]:
        assert self._client
        tools, cursor = [], None
        for _ in range(_MAX_PAGES):
            page = await self._client.list_tools(cursor=cursor)
            tools += page.tools
            if not (cursor := page.next_cursor):
                return tools
        raise ValueError(f"the list is past the limit of {_MAX_PAGES:,} pages")

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        if not self._client or not self.is_usable:
            raise ConnectionLost(self._failure)
        try:
            return _as_text(await self._client.call_tool(name, arguments))
        except SessionNotFoundError:
            raise SessionExpired("it has ended the session") from None
        except ConnectionClosedError as error:
            raise ConnectionLost(describe(error)) from error.__cause__
        except Exception as error:  # the server refused the call, or its result is not valid
            return f"Error: {error}"

    async def answers_within(self, seconds: float) -> bool:
        """Callers share one ping."""
        if not self._ping:
            self._pinged_at, self._ping = time.monotonic(), asyncio.create_task(self._send_ping())
        done, _ = await asyncio.wait([self._ping], timeout=seconds)
        return any(ping.result() for ping in done)

    def close(self) -> None:
        """The calls under way raise `ConnectionLost`. `ended` is done once the process is gone."""
        if self.is_usable and self._deadline and not self._client and not self._deadline.expired():
            self._deadline.reschedule(0)
        self._closing.set()

    async def describe_end(self, reason: str = "") -> str:
        self.close()
        await asyncio.wait([self.ended])
        tail = self._stderr.decode(errors="replace").strip()
        return f"{reason or self._failure}." + (f" The end of its stderr:\n{tail}" if tail else "")

    async def _live(self) -> None:
        try:
            async with (
                asyncio.timeout(self._startup_s if self.is_usable else 0) as self._deadline,
                AsyncExitStack() as stack,
            ):
                self._client = await self._open(stack)
                self._deadline.reschedule(None)
                self._settled.set()
                await self._closing.wait()
        except TimeoutError:
            self._failure = f"it did not answer within recovery.deadlines.startup ({self._startup_s:g} s)"
        except Exception as error:
            self._failure = describe(error)
        finally:
            self._closing.set()
            self._settled.set()

    async def _open(self, stack: AsyncExitStack) -> Client:
        """A command gets the older handshake first: version 1 of the SDK logs pages of errors at the newer one."""

        async def enter(transport: Any, mode: str) -> Client:
            return await stack.enter_async_context(
                Client(transport, mode=mode, cache=None, validate_tool_results=False)
            )

        if self._config.url:
            return await enter(by_url(self._config, lambda: self._client is not None), "auto")
        try:
            return await enter(by_command(self._key, self._config, self._keep_tail), "legacy")
        except Exception as error:
            if not _is_refusal(_first(error)):
                raise
        return await enter(by_command(self._key, self._config, self._keep_tail), "auto")

    async def _send_ping(self) -> bool:
        try:
            if not self._client or not self.is_usable:
                return False
            await self._client.session.send_ping()
        except Exception as error:  # the newest protocol has no ping, but a refusal is an answer too
            return _is_refusal(error)
        finally:
            self._stalled_s, self._ping = self.stalled_s, None
        return True

    def _keep_tail(self, chunk: bytes) -> None:
        self._stderr = (self._stderr + chunk)[-_TAIL:]


def _is_refusal(error: BaseException) -> bool:
    return isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def describe(error: BaseException) -> str:
    error = _first(error)
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        error = error.__cause__
    is_about_headers = type(error).__name__ == "LocalProtocolError"  # whose text quotes the header's value
    return "a header is not valid" if is_about_headers else str(redact(str(error))).rstrip(".") or type(error).__name__


def _as_text(result: types.CallToolResult) -> str:
    parts = [_block_as_text(block) for block in result.content]
    if result.structured_content is not None and not any(block.type == "text" for block in result.content):
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "Error: " * bool(result.is_error) + "\n".join(parts)


def _block_as_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return str(text)
        case types.ResourceLink(uri=uri) | types.EmbeddedResource(resource=types.BlobResourceContents(uri=uri)):
            return f"[resource: {uri}]"
    return f"[{block.type}: {getattr(block, 'mime_type', '')}]"
