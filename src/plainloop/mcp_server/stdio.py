"""The server on standard input and output, for the command line."""

import asyncio
import contextlib
import signal
import sys

from mcp.server.stdio import stdio_server

from plainloop.mcp_server.calls import build_server
from plainloop.service import Caller, RunService


def serve_stdio(service: RunService, caller: Caller, max_bytes: int) -> None:
    """Serve until the client closes standard input, and then stop as a worker does."""
    server = build_server(service, lambda _: caller, max_bytes)

    async def end_on_signal(signalled: asyncio.Event) -> None:
        await signalled.wait()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second one ends the process at once
        await service.close()
        signal.raise_signal(signal.SIGTERM)  # nothing else ends a read of standard input

    async def serve() -> None:
        loop, signalled = asyncio.get_running_loop(), asyncio.Event()
        # A client sends this soon after it has closed our input. A write must finish first.
        signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(signalled.set))
        ending = asyncio.create_task(end_on_signal(signalled))
        async with service.agent, stdio_server() as (incoming, outgoing):
            with contextlib.redirect_stdout(sys.stderr):  # what a tool prints is no message
                service.open()
                try:
                    await server.run(incoming, outgoing, server.create_initialization_options())
                finally:
                    await service.close()
        ending.cancel()

    asyncio.run(serve())
