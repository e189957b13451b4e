"""The tools of a recipe's MCP servers. The SDK is an optional extra, so it is imported only by `start`."""

import asyncio
import importlib.util
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from stepwell.configs.env import McpServerConfig
from stepwell.configs.secrets import is_masked, redact
from stepwell.environments.commands import resolve_command
from stepwell.errors import BadInput
from stepwell.workers.rollout.episodes.mcp_errors import ServerDied

if TYPE_CHECKING:
    from stepwell.workers.rollout.episodes.mcp_servers import Server

__all__ = ["McpTools", "ServerDied"]


class McpTools:
    """All methods run on one event loop, from any task."""

    def __init__(self, servers: Mapping[str, McpServerConfig], *, startup_s: float) -> None:
        self._configs, self._startup_s = dict(servers), startup_s
        self._servers: list[Server] = []
        self._server_of: dict[str, Server] = {}
        self.schemas: list[dict[str, Any]] = []
        """The tools in OpenAI's form, by name, whatever order the servers list them in."""

    async def start(self) -> None:
        if not self._configs:
            return
        for name, config in self._configs.items():
            _check_settings(name, config)
        if not all(map(importlib.util.find_spec, ("mcp", "mcp_types"))):  # the second came with version 2
            raise BadInput("env.mcp_servers needs version 2 of the MCP SDK. Install stepwell's `mcp` extra.")
        from stepwell.workers.rollout.episodes.mcp_servers import CommandServer, UrlServer

        try:
            for name, config in self._configs.items():
                kind = UrlServer if config.url else CommandServer
                self._servers.append(kind(f"env.mcp_servers.{name}", config, self._startup_s))
                self._servers[-1].shared()  # they all start at once
            for server, config in zip(self._servers, self._configs.values(), strict=True):
                await self._add_tools(server, config)
        except BaseException:
            await self.close()
            raise
        self.schemas.sort(key=lambda schema: schema["function"]["name"])

    async def call(self, name: str, arguments: Mapping[str, Any], timeout_s: float | None = None) -> str:
        """The result or the tool's error, as text for the model.

        Raises `TimeoutError`, `ServerDied`, or `RewardRaised` if the server can't be reached or restarted. Waits for a
        process don't count towards `timeout_s`, and a call that is made again gets all of it again.
        """
        if name not in self._server_of:
            return f"Error: there is no such tool. There are: {', '.join(sorted(self._server_of))}."
        try:  # what can't be encoded would end the session, and what the server can't decode would get no answer
            from_json(
                json.dumps({"params": {"arguments": dict(arguments)}}, allow_nan=False, ensure_ascii=False).encode()
            )
        except (ValueError, RecursionError):
            return "Error: the arguments are not valid JSON, or are nested too deeply."
        return await self._server_of[name].call(name, dict(arguments), timeout_s)

    async def close(self) -> None:
        await asyncio.gather(*(server.close() for server in self._servers))

    async def _add_tools(self, server: "Server", config: McpServerConfig) -> None:
        try:
            tools = await server.list_tools()
        except ConnectionError as error:
            what = f"{redact(config.url)} can't be reached" if config.url else "the server can't be started"
            raise BadInput(f"{server.key}: {what}: {error}") from None
        names = sorted(tool.name for tool in tools)
        if not names:
            raise BadInput(f"{server.key}: the server has no tools. Remove it.")
        if lacking := [name for name in config.tools if name not in names]:
            raise BadInput(f"{server.key}.tools: the server has no tool {lacking[0]!r}. It has {names!r:.2000}.")
        for tool in (tool for tool in tools if not config.tools or tool.name in config.tools):
            if other := self._server_of.get(tool.name):
                raise BadInput(
                    f"{server.key}: {other.key} has a tool named {tool.name!r} too. List the ones to offer in `tools`."
                )
            self._server_of[tool.name] = server
            parameters = {"type": "object", "properties": {}} | tool.input_schema  # templates loop over `properties`
            described = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
            self.schemas.append({"type": "function", "function": described})


def _check_settings(name: str, config: McpServerConfig) -> None:
    key, settings = f"env.mcp_servers.{name}", config.model_dump(mode="json")
    parts: dict[str, Any] = {
        f"{field}.{each}": {field: {each: value}}
        for field in ("env", "headers")
        for each, value in settings[field].items()
    }
    parts["url"] = {"url": config.url}
    if masked := [f"{key}.{part}=..." for part, server in parts.items() if is_masked({"mcp_servers": {name: server}})]:
        raise BadInput(f"{key}: its secrets are not stored. Pass them again as overrides: {' '.join(masked)}")
    if config.command:
        resolve_command(config.command, f"{key}.command", config.cwd, config.env.get("PATH"))
