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
from plainloop.errors import PlainloopError, SetupError
from plainloop.extensions.quota import Quota
from plainloop.extensions.subagents import Delegate
from plainloop.guards import as_guards
from plainloop.runs.config import AgentTool, Definition, members_of
from plainloop.tools.context import Context
from plainloop.tools.signature import innermost
from plainloop.tools.tool import Tool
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
    agent: Definition,
    wrap_guard: Callable[[Any], Any] = lambda guard: guard,
    wrap_member: Callable[[Delegate], Tool] = lambda member: member,
    **parts: Any,
) -> Definition:
    """Copy an agent without its watchers. A run reaches its memory only through the `Effects`."""

    def confined(tool: Tool) -> Tool:
        if not isinstance(tool, AgentTool):
            return tool
        tool = copy.copy(tool)
        tool.agent = isolated(tool.agent, wrap_guard, wrap_member)
        return wrap_member(tool) if isinstance(tool, Delegate) else tool

    async def toolset(context: Context) -> Toolset:
        made = copy.copy(await agent.toolset(context))
        made.tools = {name: confined(tool) for name, tool in made.tools.items()}
        return made

    guards = () if agent.guard is None else as_guards(agent.guard)
    guard = {kind: wrap_guard(each.function) for each in guards for kind in each.kinds}
    changed = copy.copy(agent)
    vars(changed).update(toolset=toolset, guard=guard or None, on_event=None, notify=None, **parts)
    changed.extensions = [each for each in agent.extensions if not isinstance(each, Quota)]
    return changed


def forgetful_memory(recall: Callable[[], Awaitable[Iterable[object]]]) -> object:
    """It puts these facts in the prompt, and keeps nothing."""
    return SimpleNamespace(
        arelevant=lambda *_, **__: recall(),
        recall=lambda *_, **__: (),
        remember=lambda *_, **__: None,
    )


async def team_of(agent: Definition, user: str | None = None) -> list[tuple[Definition, Toolset]]:
    """The agent and all that work for it, each with the tools that it has for this user."""
    found: dict[Definition, Toolset] = {}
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
        waiting += [(each, deps) for each in members_of(toolset) if each not in found]
    return list(found.items())


def as_returned(tool: Tool, value: Any) -> Any:
    """A JSON value as the type that the tool returns, which is what its digest expects."""
    if tool.digest:
        with contextlib.suppress(Exception):  # it has no such type, or the value does not fit it
            kind = typing.get_type_hints(innermost(tool.fn))["return"]
            return pydantic.TypeAdapter(kind).validate_python(value)
    return value
