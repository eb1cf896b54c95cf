"""What `ToolSearch` and `CodeMode` share: each takes tools, and offers them in another way."""

import abc
from collections.abc import Sequence

from plainloop.errors import SetupError
from plainloop.runs.config import Tools, as_tool
from plainloop.tools.context import NO_RUN, Context
from plainloop.tools.sources import Offer, offer_of
from plainloop.tools.tool import Tool, ToolSource


class AlwaysListed(Tool):
    """A tool that the instructions name, so the model has it directly wherever it is nested."""


class Wrapper(abc.ABC):
    """A source of tools that is made of other tools and sources."""

    def __init__(self, tools: Tools) -> None:
        if callable(tools) or isinstance(tools, str | ToolSource):
            raise SetupError(f"{type(self).__name__} takes a list of tools, as in [lookup].")
        self.instructions: dict[str, str] = {}  # those of the sources, once they are listed
        self.given = list(map(as_tool, tools))
        self._sources = [each for each in self.given if not isinstance(each, Tool)]
        self._built: tuple[list[Tool], list[Tool]] | None = None  # the inner tools, and ours

    @abc.abstractmethod
    def wrap(self, tools: list[Tool]) -> list[Tool]:
        """Make the tools that stand for these. It is called again only if they change."""

    async def list_tools(self) -> Sequence[Tool]:
        offer = await self.offer(NO_RUN)
        self.instructions = dict(offer.instructions)
        return offer.tools

    async def offer(self, context: Context) -> Offer:
        built = self._built
        if built and not self._sources:
            return Offer(built[1], {})
        inner: list[Tool] = []
        instructions: dict[str, str] = {}
        for each in self.given:
            if isinstance(each, Tool):
                inner.append(each)
            else:
                offer = await offer_of(each, context)
                inner += offer.tools
                instructions |= offer.instructions
        if not built or built[0] != inner:
            listed = [each for each in inner if isinstance(each, AlwaysListed)]
            built = self._built = inner, [*self.wrap(inner), *listed]
        return Offer(built[1], instructions)

    async def aclose(self) -> None:
        for each in self.given:
            if close := getattr(each, "aclose", None):
                await close()
