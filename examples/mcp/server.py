"""An MCP server that knows nothing of stepwell. The model can't answer without asking it."""

import re
import zlib

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("warehouse", log_level="WARNING")


@server.tool()
async def stock(part: str) -> int:
    """Counts how many of a part are in the warehouse."""
    if not re.fullmatch(r"[A-H]\d{3}", part):
        raise ToolError("a part is a letter and three digits, such as B204")
    return zlib.crc32(part.encode()) % 1000  # in place of a database


if __name__ == "__main__":
    server.run()
