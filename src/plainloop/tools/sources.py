"""Asking a source of tools what it offers to one run."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from plainloop.tools.context import Context
from plainloop.tools.tool import Tool, ToolSource


class Offer(NamedTuple):
    tools: Sequence[Tool]
    instructions: Mapping[str, str]  # for the system prompt, by the name of their source


async def offer_of(source: ToolSource, context: Context) -> Offer:
    """List a source's tools, with its own `offer(context)` if they may differ by user."""
    if offer := getattr(source, "offer", None):
        offered: Offer = await offer(context)
        return offered
    tools = await source.list_tools()
    return Offer(tools, getattr(source, "instructions", {}))
