"""The agent as a tool of a Model Context Protocol server. docs/mcp-server.md describes it.

tool         how the tool is described, and what it returns
calls        one call of it, on the run service
elicitation  putting the user's items to the client
stdio, http  the two transports
"""

from plainloop.errors import missing_extra

try:
    import mcp.server  # noqa: F401
except ModuleNotFoundError as error:
    raise missing_extra("mcp", "Serving over MCP") from error
