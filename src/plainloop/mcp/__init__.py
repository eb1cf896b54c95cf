"""The tools of MCP servers, as tools of an agent."""

import asyncio
import copy
import functools
import logging
import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Self, Unpack

from plainloop._util.aio import in_thread
from plainloop._util.redaction import redact
from plainloop.errors import SetupError, missing_extra
from plainloop.mcp import config
from plainloop.tools.tool import Marks, Tool

if TYPE_CHECKING:
    from mcp import types

    from plainloop.mcp.server import Server

log = logging.getLogger("plainloop")
_lock = threading.Lock()


class MCP:
    """A server's tools, for `Agent(tools=[...])`. It connects when a run first needs them.

    Args:
        server: A command, a URL, or an `mcpServers` configuration (its .json file or a dict).
        only: The names of the tools to offer. `*` is a wildcard.
        prefix: Put before each name, to keep apart the tools of two MCP objects.
        trust_hints: Believe what the server says of its tools, such as that one only reads.
        headers: Sent to a URL.
        env: Given to a command, which inherits little but PATH and HOME.
        connect_timeout: Seconds in which a server must start and list its tools.
        marks: Those of `tool`, for every tool. Unmarked, each is an untrusted write.
    """

    def __init__(
        self,
        server: config.Source,
        *,
        only: Iterable[str] | str | None = None,
        prefix: str = "",
        trust_hints: bool = False,
        headers: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        connect_timeout: float = 30,
        **marks: Unpack[Marks],
    ) -> None:
        self._only = None if only is None else [only] if isinstance(only, str) else list(only)
        self._prefix, self._trust_hints = prefix, trust_hints
        self._read = functools.partial(config.read, server, headers, env, connect_timeout)
        self._marks: list[tuple[tuple[str, ...], Marks]] = [((), marks)]
        self._servers: list[Server] = []  # shared with marked copies
        self._built: tuple[list[list[types.Tool]], list[Tool]] | None = None

    def marked(self, *names: str, **marks: Unpack[Marks]) -> Self:
        """A copy in which the named tools, or with no names all, have these marks of `tool`."""
        marked = copy.copy(self)
        marked._marks, marked._built = [*self._marks, (names, marks)], None
        return marked

    async def list_tools(self) -> list[Tool]:
        servers = self._servers or await in_thread(self._load)  # the SDK is slow to import
        listings = await asyncio.gather(*(server.list_tools() for server in servers))
        if not self._built or self._built[0] != listings:
            self._built = listings, self._build(zip(servers, listings, strict=True))
        return self._built[1]

    async def aclose(self) -> None:
        """Let running calls end, then stop the servers. They start again if they are needed."""
        await asyncio.gather(*(server.aclose() for server in self._servers))

    def _load(self) -> "list[Server]":
        try:
            from plainloop.mcp.server import Server
        except ImportError as error:
            raise missing_extra("mcp", "MCP") from error
        with _lock:
            if not self._servers:
                self._servers += list(map(Server, self._read()))
        return self._servers

    def _build(self, listings: "Iterable[tuple[Server, list[types.Tool]]]") -> list[Tool]:
        listed = [(server, spec) for server, specs in listings for spec in specs]
        uses = Counter(spec.name for _, spec in listed)
        tools, known = [], set[str]()
        for server, spec in listed:
            long_name = f"{server.entry.name}_{spec.name}"
            name = self._prefix + (long_name if uses[spec.name] > 1 else spec.name)
            known |= (aliases := {name, long_name, spec.name})
            if self._only is not None and not _matches(aliases, self._only):
                continue
            tool = Tool(name, spec.description, spec.input_schema, server.caller(spec.name))
            try:
                tool.schema  # noqa: B018 - reading it checks it
            except SetupError as error:
                log.warning("Left out a tool of %s. %s", server.entry.name, redact(str(error)))
                continue
            marks = _believed(spec.annotations if self._trust_hints else None)
            for names, more in self._marks:
                if not names or _matches(aliases, names):
                    marks |= more
            tools.append(tool.marked(**marks))

        # A misspelt name could leave a dangerous tool without its approval.
        for wanted in [*(self._only or ()), *(name for names, _ in self._marks for name in names)]:
            if not _matches(known, [wanted]):
                choices = ", ".join(uses)
                raise SetupError(f"No MCP tool is named {wanted!r}: choose from {choices}.")
        return tools


def _matches(names: Iterable[str], patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns for name in names)


def _believed(hints: "types.ToolAnnotations | None") -> Marks:
    if hints is None:
        return Marks(untrusted=True)
    return Marks(
        read_only=bool(hints.read_only_hint),
        repeatable=bool(hints.idempotent_hint),
        untrusted=hints.open_world_hint is not False,
    )
