"""`ToolSearch`: two fixed tools in place of many. Schemas reach the model only as results."""

from collections.abc import Callable
from typing import Annotated, Any

from plainloop._util.aio import blocking
from plainloop._util.text import head, measure
from plainloop.errors import SetupError, ToolError
from plainloop.extensions.tool_search.catalogue import Catalogue
from plainloop.extensions.tool_search.meaning import meanings_for
from plainloop.extensions.wrapping import Wrapper
from plainloop.messages import Json
from plainloop.models.model import Model
from plainloop.runs.config import Tools
from plainloop.tools.render import render
from plainloop.tools.tool import Tool

RESULTS = 5
MAX_RESULT_TOKENS = 1300  # the best match is always whole; the others are, while they fit
BRIEF_TOKENS = 30

SEARCH = (
    "Find the tool for any request, such as looking something up or changing something. Always "
    "call this first, before you answer. It gives the best matches with their parameters, or "
    "fails if none matches."
)
NEXT = "None of these has run, so do not answer the user yet. Your next reply must be a tool call."
CALL = (
    "Call a tool that search_tools has found. Use its exact name and parameters. "
    "It fails if there is no such tool."
)
CALL_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "description": "The tool's name."},
        "arguments": {
            "type": "object",
            "description": "Its arguments, by parameter name.",
            "additionalProperties": True,
        },
    },
    "required": ["name", "arguments"],
    "additionalProperties": False,
}


class ToolSearch(Wrapper):
    """Tools that the model finds with `search_tools`, and calls with `call_tool`.

    Args:
        tools: Whatever an agent's `tools` may list.
        embed: "local", an embedding model, or a function from texts to vectors. With none, the
            search is by words alone.
    """

    def __init__(
        self, tools: Tools, *, embed: str | Model | Callable[[list[str]], Any] | None = None
    ) -> None:
        super().__init__(tools)
        self._catalogue = Catalogue([], meanings_for(embed))

    async def asearch(self, query: str, top_k: int = RESULTS) -> list[Tool]:
        """Find the tools that best match the query, best first."""
        if not isinstance(query, str):
            raise SetupError(f"A query must be a string, not {type(query).__name__}.")
        if not isinstance(top_k, int) or top_k < 0:
            raise SetupError(f"top_k must be a whole number of 0 or more, not {top_k!r}.")
        await self.list_tools()
        return await self._catalogue.search(query, top_k)

    search = blocking(asearch)

    def wrap(self, tools: list[Tool]) -> list[Tool]:
        # A run keeps the catalogue that it began with, whatever a server lists later.
        catalogue = self._catalogue = self._catalogue.with_tools(tools)

        async def search_tools(
            query: Annotated[str, "What you need to do, in a few words."],
        ) -> Json:
            found = await catalogue.search(query, RESULTS)
            if not found:
                raise ToolError("No tool matches. Search with other words, or in English.")
            return {"tools": _describe(found), "next": NEXT}

        search = Tool("search_tools", SEARCH, None, search_tools)
        search = search.marked(read_only=True, timeout=None)  # the first may embed every tool
        search.is_action = False
        call = Tool("call_tool", CALL, CALL_SCHEMA, _call_of_itself).marked(read_only=True)
        call.dispatches = True
        call.reaches = tools
        return [search, call]


def _describe(tools: list[Tool]) -> list[Json]:
    described: list[Json] = []
    room = MAX_RESULT_TOKENS
    for tool in tools:
        entry = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
        if described and measure(render(entry).text).tokens > room:
            entry["description"] = head(tool.description, BRIEF_TOKENS)
            entry["parameters"] = "Search for its name to see them."
        room -= measure(render(entry).text).tokens
        described.append(entry)
    return described


def _call_of_itself(name: str, arguments: Json) -> None:
    """Refuse the only call that gets here: any other has become the named tool's own."""
    raise ToolError(f"Give call_tool the name of the tool itself, such as {name!r}.")
