"""Keeps an MCP server going, so that a call that hangs or kills it costs no other call its result."""

import asyncio
import resource
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mcp import types

from stepwell.configs.env import McpServerConfig
from stepwell.errors import RewardRaised
from stepwell.workers.rollout.episodes.mcp_connection import Connection, ConnectionLost, SessionExpired, describe
from stepwell.workers.rollout.episodes.mcp_errors import ServerDied
from stepwell.workers.rollout.episodes.mcp_transports import MessageTooLarge

PING_S = 2.0
"""How long a command's server has to answer after a call was given up."""
STALL_S = 30.0
"""How long a server may be silent while calls wait behind another, and a URL's after a call has timed out."""
MAX_ABANDONED = 4
"""A cancelled call may run on in a thread, which nothing shows. After this many, the process is replaced."""
MAX_ALONE = 8
"""The most processes at once for calls that are made again."""


class Server(ABC):
    def __init__(self, key: str, config: McpServerConfig, startup_s: float) -> None:
        self.key, self._config, self._startup_s = key, config, startup_s
        self._shared: Connection | None = None
        self._connections: set[Connection] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_closed = False

    @abstractmethod
    async def call(self, name: str, arguments: dict[str, Any], timeout_s: float | None) -> str: ...

    async def list_tools(self) -> list[types.Tool]:
        """Follows `shared`, which begins the connection."""
        connection = self._shared
        assert connection
        try:
            await connection.wait_until_open()
            async with asyncio.timeout(self._startup_s):
                return await connection.list_tools()
        except ConnectionLost as error:
            raise ConnectionError(str(error)) from None
        except Exception as error:
            reason = f"listing its tools failed: {describe(error)}"
            raise ConnectionError(await connection.describe_end(reason)) from None

    def shared(self) -> Connection:
        if not self._shared or not self._shared.is_usable:
            self._shared = self._connect()
        return self._shared

    async def close(self) -> None:
        self._is_closed = True
        for connection in self._connections:
            connection.close()
        for task in self._tasks:
            task.cancel()
        if pending := [*self._tasks, *(connection.ended for connection in self._connections)]:
            await asyncio.wait(pending)

    def _connect(self) -> Connection:
        if self._is_closed:
            raise RewardRaised(f"{self.key} was closed during a call")
        connection = Connection(self.key, self._config, self._startup_s)
        self._connections.add(connection)
        connection.ended.add_done_callback(lambda _: self._connections.discard(connection))
        return connection

    async def _opened(self, connection: Connection) -> Connection:
        try:
            await connection.wait_until_open()
        except ConnectionLost as error:
            raise RewardRaised(
                f"{self.key} can't be {'reached' if self._config.url else 'restarted'}: {error}"
            ) from None
        return connection

    def _in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


class UrlServer(Server):
    def __init__(self, key: str, config: McpServerConfig, startup_s: float) -> None:
        super().__init__(key, config, startup_s)
        self._sockets = asyncio.Semaphore(max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, 64))

    async def call(self, name: str, arguments: dict[str, Any], timeout_s: float | None) -> str:
        async with self._sockets:
            try:
                with suppress(SessionExpired):
                    return await self._call(name, arguments, timeout_s)
                return await self._call(name, arguments, timeout_s)
            except ConnectionLost as error:
                if isinstance(error.__cause__, MessageTooLarge):
                    raise ServerDied(f"{self.key} answered a call of {name} with {error}") from None
                raise RewardRaised(f"{self.key} can't be reached: {error}") from None

    async def _call(self, name: str, arguments: dict[str, Any], timeout_s: float | None) -> str:
        connection = await self._opened(self.shared())
        try:
            async with asyncio.timeout(timeout_s):
                return await connection.call(name, arguments)
        except SessionExpired:
            connection.close()
            raise
        except ConnectionLost:
            if not connection.is_usable:  # another call learnt first that the session has expired
                raise SessionExpired("it has ended the session") from None
            raise
        except TimeoutError:
            if await connection.answers_within(min(STALL_S, self._startup_s)):
                raise
            raise ConnectionLost(f"it has stopped answering since a call of {name}") from None


class CommandServer(Server):
    """Calls share one process. If that is lost, nothing tells which call was to blame, so each runs again alone."""

    def __init__(self, key: str, config: McpServerConfig, startup_s: float) -> None:
        super().__init__(key, config, startup_s)
        self._under_way: dict[Connection, int] = {}
        self._watchers: dict[Connection, asyncio.Task[None]] = {}
        self._started = self._abandoned = self._wanting_alone = 0
        self._slots, self._spares = asyncio.Semaphore(MAX_ALONE), list[Connection]()

    async def call(self, name: str, arguments: dict[str, Any], timeout_s: float | None) -> str:
        await self._wait_for_the_old_process()
        with self._using(connection := self.shared(), timeout_s):
            await self._opened(connection)
            self._started += 1
            number, stalled_s, had_company = self._started, connection.stalled_s, self._under_way[connection] > 1
            try:
                async with asyncio.timeout(timeout_s):
                    return await connection.call(name, arguments)
            except ConnectionLost:
                connection.close()
            except asyncio.CancelledError:
                self._in_background(self._after_abandoning(connection))
                raise
            except TimeoutError:
                had_company |= self._started > number
                is_responsive = await self._after_abandoning(connection)
                has_queued = not is_responsive or connection.stalled_s - stalled_s > max((timeout_s or 0) / 10, 0.25)
                if not (had_company and has_queued):
                    raise
        return await self._call_alone(name, arguments, timeout_s)

    async def _wait_for_the_old_process(self) -> None:
        """It may hold a lock or a port that the new one needs."""
        if self._shared and not self._shared.is_usable:
            await asyncio.wait([self._shared.ended])

    @contextmanager
    def _using(self, connection: Connection, timeout_s: float | None) -> Iterator[None]:
        if connection not in self._under_way:
            self._watchers[connection] = self._in_background(self._watch(connection, min((timeout_s or 4) / 4, 1)))
        self._under_way[connection] = self._under_way.get(connection, 0) + 1
        try:
            yield
        finally:
            self._under_way[connection] -= 1
            if not self._under_way[connection]:
                del self._under_way[connection]
                self._watchers.pop(connection).cancel()
                if connection is not self._shared:
                    connection.close()

    async def _watch(self, connection: Connection, interval_s: float) -> None:
        """Pings while calls are under way, which shows whether they wait behind one that blocks the server."""
        with suppress(ConnectionLost):
            await connection.wait_until_open()
        while connection.is_usable:
            await asyncio.sleep(interval_s)
            if not await connection.answers_within(STALL_S) and self._under_way[connection] > 1:
                connection.close()

    async def _after_abandoning(self, connection: Connection) -> bool:
        """Whether the server still answers. If not, it is killed."""
        if not await connection.answers_within(PING_S):
            connection.close()
            return False
        if connection is self._shared:
            self._abandoned += 1
            if self._abandoned % MAX_ABANDONED == 0:
                self._shared = None  # the last call under way closes it
                if connection not in self._under_way:
                    connection.close()
        return True

    async def _call_alone(self, name: str, arguments: dict[str, Any], timeout_s: float | None) -> str:
        self._wanting_alone += 1
        try:
            await self._wait_for_the_old_process()
            async with self._slots:
                connection = self._spares.pop() if self._spares else self._connect()
                try:
                    await self._opened(connection)
                    async with asyncio.timeout(timeout_s):
                        text = await connection.call(name, arguments)
                except ConnectionLost:
                    raise ServerDied(
                        f"{self.key} died in a call of {name}: {await connection.describe_end()}"
                    ) from None
                except BaseException:
                    connection.close()
                    raise
                self._spares.append(connection)
                return text
        finally:
            self._wanting_alone -= 1
            while len(self._spares) > self._wanting_alone:
                self._spares.pop().close()
