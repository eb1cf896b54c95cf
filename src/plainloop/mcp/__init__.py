"""The client of Model Context Protocol servers. docs/mcp.md describes it."""

from plainloop.mcp.source import MCP

__all__ = ["MCP"]
