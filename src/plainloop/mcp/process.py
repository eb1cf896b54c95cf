"""The stdio transport: a server that is a command.

The SDK's own does not reveal the process, so it cannot stop what a dead server has started. That is
a problem only outside Windows, where the SDK's job object does it.
"""

import asyncio
import contextlib
import json
import math
import os
import signal
import sys
from collections.abc import AsyncIterator
from typing import Any

import anyio
from anyio.abc import ObjectReceiveStream
from mcp import StdioServerParameters, stdio_client, types
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

from plainloop.mcp.config import Entry

GRACE_SECONDS = 2  # for a server to end after its input has, and again after SIGTERM
MAX_MESSAGE_BYTES = 64_000_000  # the SDK's limit for an event, 1 MB, is less than a screenshot


def stdio(entry: Entry, stderr: Any) -> contextlib.AbstractAsyncContextManager[Any]:
    """Make a transport that starts the entry's command, and stops it on leaving."""
    command = StdioServerParameters(
        command=entry.command, args=list(map(str, entry.args)), env=entry.variables, cwd=entry.cwd
    )
    if sys.platform == "win32":
        return stdio_client(command, stderr)
    return _in_process_group(command, stderr)


@contextlib.asynccontextmanager
async def _in_process_group(command: StdioServerParameters, stderr: Any) -> AsyncIterator[Any]:
    with anyio.CancelScope(shield=True):  # or a process could start with nobody to stop it
        _, process = await asyncio.get_running_loop().subprocess_exec(
            _Process,
            command.command,
            *command.args,
            env=get_default_environment() | (command.env or {}),
            cwd=command.cwd,
            stderr=stderr,
            start_new_session=True,
        )
    to_server, outgoing = anyio.create_memory_object_stream[SessionMessage](math.inf)
    writer = asyncio.create_task(process.write_all(outgoing))
    with to_server, outgoing, process.incoming:
        try:
            yield process.incoming, to_server
        finally:
            with anyio.CancelScope(shield=True):
                to_server.close()
                await writer
                await process.stop()


class _Process(asyncio.SubprocessProtocol):
    """A server's process, which reads and writes one JSON-RPC message a line."""

    def __init__(self) -> None:
        self._received, self.incoming = anyio.create_memory_object_stream[SessionMessage](math.inf)
        self._unfinished_line = bytearray()
        self._exited = asyncio.Event()

    async def write_all(self, messages: ObjectReceiveStream[SessionMessage]) -> None:
        async for each in messages:
            line = each.message.model_dump_json(by_alias=True, exclude_unset=True)
            if not self._stdin.is_closing():
                self._stdin.write(f"{line}\n".encode())

    async def stop(self) -> None:
        """Close the server's input, then use signals for as long as it stays."""
        self._stdin.close()
        await self._wait()
        for number in (signal.SIGTERM, signal.SIGKILL):
            if not self._exited.is_set():
                self._signal_group(number)
                await self._wait()
        self._received.close()
        self._transport.close()

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.SubprocessTransport = transport
        self._stdin: asyncio.WriteTransport = transport.get_pipe_transport(0)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._unfinished_line += data
        if b"\n" in data:
            *lines, self._unfinished_line = self._unfinished_line.split(b"\n")
            for line in lines:
                self._deliver(line)
        if len(self._unfinished_line) > MAX_MESSAGE_BYTES:
            self._unfinished_line.clear()
            self._received.close()  # which fails the calls that wait, and ends the connection

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self._received.close()

    def process_exited(self) -> None:
        # Its children could hold its output open, and a call would then wait in vain.
        self._signal_group(signal.SIGKILL)
        self._exited.set()
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._received.close)

    def _deliver(self, line: bytearray) -> None:
        try:
            value = json.loads(line.decode(errors="replace"))
            message = types.jsonrpc_message_adapter.validate_python(value)
        except (ValueError, RecursionError):
            return  # a banner or a line of a log
        with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            self._received.send_nowait(SessionMessage(message))

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(OSError):  # nothing is left in it
            os.killpg(self._transport.get_pid(), number)

    async def _wait(self) -> None:
        with anyio.move_on_after(GRACE_SECONDS):
            await self._exited.wait()
