"""What a call of an MCP tool raises, apart from the modules that need the SDK."""


class ServerDied(Exception):
    """A call killed a server process that ran nothing else, or got a result past the size limit."""
