"""An MCP server with well and badly behaved tools. It speaks stdio, or HTTP on the socket whose number it is given."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from mcp import types
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError


class Paged(MCPServer):
    async def _handle_list_tools(self, ctx, params):
        tools, start = await self.list_tools(), int((params and params.cursor) or 0)
        rest = str(start + 4) if tools[start + 4 :] else None
        return types.ListToolsResult(tools=tools[start : start + 4], next_cursor=rest)


server = Paged("test", log_level="CRITICAL")
barriers = {}


@server.tool()
async def echo(text: str, times: int = 1) -> str:
    """Says it back."""
    return text * times


@server.tool()
async def meet(group: str, number: int, of: int) -> str:
    await barriers.setdefault(group, asyncio.Barrier(of)).wait()
    return str(number)


@server.tool()
def whoami(ctx: Context) -> str:
    return f"{os.getpid()} {Path.cwd()} {os.environ.get('GREETING')} {(ctx.headers or {}).get('x-greeting')}"


@server.tool()
def structured() -> types.CallToolResult:
    return types.CallToolResult(content=[], structured_content={"城市": "Zürich"})


@server.tool()
def picture() -> Image:
    return Image(data=b"x" * 100, format="png")


@server.tool()
def fail() -> str:
    raise ToolError("нет такого")


@server.tool()
async def wait(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "waited"


@server.tool()
def wait_in_a_thread() -> str:
    time.sleep(600)


@server.tool()
async def block(note: str = "") -> str:
    if note:
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        Path(note).write_text(f"{os.getpid()} {child.pid}")
    time.sleep(600)


@server.tool()
async def die() -> str:
    print("last words", file=sys.stderr, flush=True)
    os._exit(3)


@server.tool()
def shout(mebibytes: int) -> str:
    for _ in range(mebibytes):
        print("x" * 2**20, file=sys.stderr, flush=True)
    return "done"


def behind_a_gateway(app):
    """Answers with the status in the file `gateway`, while there is one. At /old, it knows only sessions."""

    async def gateway(scope, receive, send):
        is_new = (b"mcp-method", b"server/discover") in scope.get("headers", ())
        if Path("gateway").exists() or (scope.get("path") == "/old" and is_new):
            status = int(Path("gateway").read_text()) if Path("gateway").exists() else 400
            await send({"type": "http.response.start", "status": status})
            await send({"type": "http.response.body", "body": b"no"})
        else:
            await app(scope | ({"path": "/mcp"} if scope.get("path") == "/old" else {}), receive, send)

    return gateway


if sys.argv[1:]:
    import uvicorn

    config = uvicorn.Config(behind_a_gateway(server.streamable_http_app()), log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
else:
    print("a banner that is no message", flush=True)
    server.run()
