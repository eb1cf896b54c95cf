"""A copy of an agent, and of its whole team, that leaves no trace and alerts nobody."""

import contextlib
import contextvars
import copy
import logging
import typing
from collections.abc import Awaitable, Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import pydantic

from plainloop._util.aio import resolved
from plainloop._util.redaction import describe
from plainloop.agent import Agent, altered
from plainloop.errors import PlainloopError, SetupError
from plainloop.extensions.subagents import Delegate
from plainloop.tools.signature import innermost
from plainloop.tools.tool import Context, Tool
from plainloop.tools.toolset import Toolset

_rehearsing = contextvars.ContextVar("rehearsing", default=False)
logging.getLogger("plainloop").addFilter(lambda _: not _rehearsing.get())


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """An escalation in the log may page someone, so only those of real runs get there."""
    token = _rehearsing.set(True)
    try:
        yield
    finally:
        _rehearsing.reset(token)


def isolated(
    agent: Agent,
    wrap_guard: Callable[[Any], Any] = lambda guard: guard,
    wrap_member: Callable[[Delegate], Tool] = lambda member: member,
    **parts: Any,
) -> Agent:
    """It has no watchers. A run still reaches for memory, but only through its `effects`."""

    def confined(tool: Tool) -> Tool:
        if not isinstance(tool, Delegate):
            return tool
        tool = copy.copy(tool)
        tool.agent = isolated(tool.agent, wrap_guard, wrap_member)
        return wrap_member(tool)

    async def toolset(context: Context) -> Toolset:
        made = copy.copy(await agent.toolset(context))
        made.tools = {name: confined(tool) for name, tool in made.tools.items()}
        made.members = list(map(_without_memory, made.members))
        return made

    guard = agent.guard and wrap_guard(agent.guard)
    return altered(agent, toolset=toolset, guard=guard, on_event=None, memory=None, **parts)


def _without_memory(agent: Agent) -> Agent:
    """For the check before a run, which would ask each member's memory about its users."""
    if toolset := copy.copy(agent.fixed_toolset):
        toolset.members = list(map(_without_memory, toolset.members))
    return altered(agent, memory=None, fixed_toolset=toolset)


def forgetful_memory(recall: Callable[[], Awaitable[Iterable[object]]]) -> object:
    """It puts these facts in the prompt, and keeps nothing."""
    return SimpleNamespace(
        arelevant=lambda *_, **__: recall(),
        recall=lambda *_, **__: (),
        remember=lambda *_, **__: None,
    )


async def team_of(agent: Agent, user: str | None = None) -> list[tuple[Agent, Toolset]]:
    """The agent and all that work for it, each with the tools that it has for this user."""
    found: dict[Agent, Toolset] = {}
    waiting = [(agent, None)]
    while waiting and len(found) < 10_000:  # a function may make new members for ever
        member, deps = waiting.pop(0)
        try:
            if member.deps is not None:
                deps = await resolved(member.deps(user)) if callable(member.deps) else member.deps
            toolset = found[member] = await member.toolset(Context("", user, deps))
        except PlainloopError:
            raise
        except Exception as error:
            raise SetupError(
                f"The deps, tools or instructions of {member.name} fail for the user {user!r} "
                f"with {describe(error)}; give the case a user, or the agent deps=."
            ) from error
        waiting += [(each, deps) for each in toolset.members if each not in found]
    return list(found.items())


def as_returned(tool: Tool, value: Any) -> Any:
    """A JSON value as the type that the tool returns, which is what its digest expects."""
    if tool.digest:
        with contextlib.suppress(Exception):  # it has no such type, or the value does not fit it
            kind = typing.get_type_hints(innermost(tool.fn))["return"]
            return pydantic.TypeAdapter(kind).validate_python(value)
    return value
