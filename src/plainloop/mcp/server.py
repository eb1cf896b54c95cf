"""One server: its tools, and calls to them from any thread or event loop."""

import asyncio
import base64
import contextlib
import json
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from mcp import Client, MCPError, SessionNotFoundError, types

from plainloop._util.redaction import redact
from plainloop.errors import SetupError, ToolError
from plainloop.mcp.config import Entry
from plainloop.mcp.connection import Connection, at_home, explain
from plainloop.messages import Media

_REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)


class Disconnected(ToolError):
    """By this name the runtime knows that a write may have taken effect."""


class Server:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self._connection: Connection | None = None
        self._listing: list[types.Tool] | None = None

    async def list_tools(self) -> list[types.Tool]:
        """Asked once, so a server that dies later fails its own calls and not every run."""
        if (listing := self._listing) is None:
            listing = self._listing = await at_home(self._list())
        return listing

    def caller(self, name: str) -> Callable[..., Awaitable[Any]]:
        async def call(**arguments: Any) -> Any:
            return _value(await at_home(self._call(name, arguments)))

        return call

    async def aclose(self) -> None:
        self._listing = None
        if self._connection:
            await at_home(self._connection.aclose())

    def _connect(self) -> Connection:
        if not (self._connection and self._connection.alive):
            self._connection = Connection(self.entry)
            weakref.finalize(self, self._connection.retire)  # for an MCP that is just dropped
        return self._connection

    async def _list(self) -> list[types.Tool]:
        async with (connection := self._connect()).use() as client:
            try:
                async with asyncio.timeout(self.entry.connect_timeout):
                    return await _all_pages(client)
            except Exception as error:
                connection.retire()
                raise SetupError(
                    f"Check the MCP server {self.entry.name}, which does not list its tools "
                    f"({explain(error)})."
                ) from None

    async def _call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        who, connection = f"The MCP server {self.entry.name}", self._connect()
        try:
            async with connection.use() as client:
                return await client.call_tool(name, arguments)
        except SetupError as error:
            raise ToolError(f"The call was not sent. {error}") from None
        except SessionNotFoundError:
            connection.retire()
            raise ToolError(f"{who} had ended the session, so make the call again.") from None
        except Exception as error:
            if type(error) is MCPError and error.code in _REFUSALS:
                raise ToolError(f"{who} refused the call: {error}") from None
            # A process that answers with an error is still there, and may hold state worth keeping.
            if self.entry.url:
                connection.retire()
            raise Disconnected(f"{who} failed during the call ({explain(error)}).") from None


async def _all_pages(client: Client) -> list[types.Tool]:
    tools: dict[str, types.Tool] = {}
    cursor, seen = None, set[str | None]()
    try:
        while cursor not in seen:
            seen.add(cursor)
            page = await client.list_tools(cursor=cursor)
            tools |= {tool.name: tool for tool in page.tools}
            cursor = page.next_cursor or None
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:  # it offers only resources or prompts
            raise
    return list(tools.values())


def _value(result: types.CallToolResult) -> str | list[str | Media]:
    parts = [_part(block) for block in result.content]
    if result.structured_content is not None and not any(isinstance(p, str) and p for p in parts):
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    text = redact("\n".join(part for part in parts if isinstance(part, str)))
    if result.is_error:
        raise ToolError(text or "The tool failed, and gave no reason.")
    media = [part for part in parts if isinstance(part, Media)]
    return [text, *media] if media else text


def _part(block: types.ContentBlock) -> str | Media:
    content = block.resource if block.type == "resource" else block
    if isinstance(content, types.TextContent | types.TextResourceContents):
        return content.text
    if isinstance(content, types.ResourceLink):
        return f"{content.name}: {content.uri}"
    data = content.blob if isinstance(content, types.BlobResourceContents) else content.data
    with contextlib.suppress(ValueError):  # the call succeeded, even if no model takes its data
        return Media(base64.b64decode(data), content.mime_type or "")
    return f"[Data of type {content.mime_type}, which cannot be shown.]"
