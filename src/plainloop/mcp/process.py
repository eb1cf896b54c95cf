"""A server that is a command. The SDK ends its process, but not those that it has started."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator
from typing import Any

import anyio
from mcp import StdioServerParameters, stdio_client

from plainloop.mcp.config import Entry


@contextlib.asynccontextmanager
async def stdio(entry: Entry, stderr: Any) -> AsyncIterator[Any]:
    env = {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in entry.env.items()}
    command = StdioServerParameters(
        command=entry.command, args=list(map(str, entry.args)), env=env, cwd=entry.cwd
    )
    transport: Any = stdio_client(command, stderr)
    watcher = None
    try:
        async with transport as streams:
            process = transport.gen.ag_frame.f_locals["process"]  # the SDK shows it nowhere else
            watcher = asyncio.create_task(_watch(process))
            yield streams
    finally:
        if watcher and watcher.cancel():  # else it has done this, and the id may be another's now
            await _end_group(process.pid)


async def _watch(process: Any) -> None:
    """A dead server's children can hold its output open, and a call would then wait in vain."""
    while process.returncode is None:  # wait() would wait for that output too
        await asyncio.sleep(0.25)
    await _end_group(process.pid)


async def _end_group(leader: int) -> None:
    if sys.platform != "win32":  # where the SDK's job object does it
        with anyio.move_on_after(0.5, shield=True), contextlib.suppress(OSError):
            while True:  # until there is nothing left to signal
                os.killpg(leader, signal.SIGKILL)
                await anyio.sleep(0.01)
