"""The app on a port, for the command line."""

import asyncio
import contextlib
import signal
import socket
import sys

import uvicorn

from plainloop.errors import SetupError
from plainloop.web.app import App


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        problem = (
            f"Cannot listen on {host}, port {port} ({error}): choose another --port or --host."
        )
        raise SetupError(problem) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(app: App, listener: socket.socket) -> None:
    """Serve on the main thread until a signal comes, and then stop as a worker does."""

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            for number in (signal.SIGINT, signal.SIGTERM):  # a second one ends the process at once
                signal.signal(number, signal.SIG_DFL)
            # uvicorn waits for open streams before it tells the app, and they wait for their runs.
            await app.service.close()
            await super().shutdown(sockets)

    async def until_stopped() -> None:
        async with app.service.agent:
            await server.serve([listener])

    def leave(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        server.should_exit = True

    if sys.platform != "win32":  # a stream takes two sockets, and the usual limit is 256 or 1,024
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 10_240)), hard))
    # There is no access log, since the link holds the token.
    config = uvicorn.Config(
        app, ws="none", log_level="warning", access_log=False, timeout_graceful_shutdown=3
    )
    server = Server(config)
    # uvicorn raises the signal again once it has stopped, which would leave the agent unclosed.
    signal.signal(signal.SIGTERM, leave)
    asyncio.run(until_stopped())
