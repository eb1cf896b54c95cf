"""Refusing, before it is served, an agent with a tool that its users must not share."""

from collections.abc import Iterable, Iterator

from plainloop.errors import SetupError
from plainloop.extensions.wrapping import Wrapper
from plainloop.runs.config import AgentTool, Definition
from plainloop.tools.tool import Tool


def check_fit_to_serve(agent: Definition) -> None:
    """Raise SetupError for such a tool. One that is made anew for each run refuses its calls."""
    for each in _tools_of(agent):
        if each.not_for_serving:
            raise SetupError(each.not_for_serving)


def _tools_of(agent: Definition) -> Iterator[Tool]:
    yield from _tools_in(agent.tools)
    for extension in agent.extensions:  # such as a flow's nodes
        yield from _tools_in(extension.tools)


def _tools_in(given: object) -> Iterator[Tool]:
    for each in given if isinstance(given, Iterable) else ():
        if isinstance(each, AgentTool):
            yield from _tools_of(each.agent)
        elif isinstance(each, Wrapper):
            yield from _tools_in(each.given)
        elif isinstance(each, Tool):
            yield each
