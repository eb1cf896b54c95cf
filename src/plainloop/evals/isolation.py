"""Rehearsals: runs that leave no trace, alert nobody and are charged to no user's quota."""

import contextlib
import contextvars
import logging
import typing
from collections.abc import Iterator
from typing import Any

import pydantic

from plainloop._util.aio import resolved
from plainloop._util.redaction import describe
from plainloop.errors import PlainloopError, SetupError
from plainloop.extensions.memory import Remembering
from plainloop.extensions.quota import Quota
from plainloop.memory import Memory
from plainloop.messages import Json
from plainloop.run import Effects, Extension, RunConfig
from plainloop.runs.config import Definition, members_of
from plainloop.tools.context import Context
from plainloop.tools.signature import innermost
from plainloop.tools.tool import Tool
from plainloop.tools.toolset import Toolset

_rehearsing = contextvars.ContextVar("rehearsing", default=False)
logging.getLogger("plainloop").addFilter(lambda _: not _rehearsing.get())


@contextlib.contextmanager
def unlogged() -> Iterator[None]:
    """Keep rehearsals out of the log, where an escalation may page someone."""
    token = _rehearsing.set(True)
    try:
        yield
    finally:
        _rehearsing.reset(token)


class Rehearsal(Effects):
    """Takes the watchers, the quota and the real memory away from every agent of a team."""

    is_rehearsal = True

    def __init__(self) -> None:
        self.scratch_memories: dict[int, Memory] = {}  # by the id of the real one
        self._stand_ins: list[Extension[Any]] = []

    def adapt(self, config: RunConfig) -> RunConfig:
        kept = [each for each in config.extensions if not isinstance(each, Quota)]
        extensions = tuple(map(self._without_real_memory, kept))
        return config._replace(extensions=extensions, watchers=(), notifies=False)

    async def aclose(self) -> None:
        for memory in self.scratch_memories.values():
            await memory.aclose()

    def new_memory(self, real: object) -> Memory:
        """Make the throwaway memory that takes the place of a real one."""
        return Memory(":memory:")

    def _without_real_memory(self, extension: Extension[Any]) -> Extension[Any]:
        if not isinstance(extension, Remembering) or extension in self._stand_ins:
            return extension
        real = extension.memory
        if id(real) not in self.scratch_memories:
            self.scratch_memories[id(real)] = self.new_memory(real)
        self._stand_ins.append(Remembering(self.scratch_memories[id(real)]))
        return self._stand_ins[-1]


async def team_of(
    agent: Definition, user: str | None = None, metadata: Json | None = None
) -> list[tuple[Definition, Toolset]]:
    """List the agent and all that work for it, each with the tools that it has for this user."""
    found: dict[Definition, Toolset] = {}
    waiting = [(agent, None)]
    while waiting and len(found) < 10_000:  # a function may make new members for ever
        member, deps = waiting.pop(0)
        try:
            if member.deps is not None:
                deps = await resolved(member.deps(user)) if callable(member.deps) else member.deps
            context = Context("", user, deps, metadata=metadata or {})
            toolset = found[member] = await member.toolset(context)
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
    """Convert a JSON value to the type that the tool returns, which its digest expects."""
    if tool.digest:
        with contextlib.suppress(Exception):  # it has no such type, or the value does not fit it
            kind = typing.get_type_hints(innermost(tool.fn))["return"]
            return pydantic.TypeAdapter(kind).validate_python(value)
    return value
