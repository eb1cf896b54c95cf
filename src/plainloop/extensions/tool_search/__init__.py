"""Tool search. docs/many-tools.md describes it."""

from plainloop.extensions.tool_search.source import ToolSearch

__all__ = ["ToolSearch"]
