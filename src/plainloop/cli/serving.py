"""`plainloop ui`, `plainloop serve` and `plainloop mcp`."""

import argparse
import contextlib
import ipaddress
import os
import secrets
import sys
from typing import TYPE_CHECKING
from urllib.parse import quote

from plainloop._util.aio import block_on
from plainloop.agent import Agent
from plainloop.cli import apps
from plainloop.cli.options import Commands, add_command, missing_store
from plainloop.cli.terminal import out, say
from plainloop.errors import SetupError, missing_extra
from plainloop.journal import default_store, has_queue
from plainloop.runs.config import check_models

if TYPE_CHECKING:
    from plainloop.web import App


def add_commands(commands: Commands) -> None:
    for command in (ui, serve):
        add = add_command(commands, command, json=False).add_argument
        add("--port", type=int, default=8765, help="default: 8765; 0 takes any free one")
        add("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine only")
    add("app", metavar="APP")
    add("--model", help="in place of the app's own")
    add("--max-runs", type=int, default=1000, help="at once; more are refused (default: 1000)")
    add("--max-body", type=int, default=4_000_000, help="bytes in a request (default: 4000000)")

    add = add_command(commands, mcp, json=False).add_argument
    add("app", metavar="APP")
    add("--model", help="in place of the app's own")
    add("--user", help="act as this customer, who sees only their own runs")
    add("--max-runs", type=int, default=1000, help="at once; more are refused (default: 1000)")
    add("--max-body", type=int, default=4_000_000, help="bytes in a call (default: 4000000)")


def ui(args: argparse.Namespace) -> int:
    """Read the store's runs and facts in a browser."""
    from plainloop.memory import Memory
    from plainloop.web import App

    if problem := missing_store(args.store):
        raise SetupError(problem)
    if not (args.store or os.environ.get("PLAINLOOP_STORE") or os.path.isfile(default_store())):
        say(f"There is no store at {default_store()} yet. To read another, give --store.")
    agent = Agent(store=args.store, memory=Memory(args.store))
    agent.runs(limit=1)  # a store that cannot be read is refused now
    return _serve(App(agent, read_only=True), args)


def serve(args: argparse.Namespace) -> int:
    """Serve an app: the viewer, chat, the approval inbox and the API."""
    from plainloop.web import App

    agent = apps.load(args.app, args.store, args.model)
    has_tokens = os.environ.get("PLAINLOOP_TOKEN") or os.environ.get("PLAINLOOP_CHAT_TOKEN")
    chat_token = None if has_tokens else secrets.token_urlsafe(24)
    app = App(agent, chat_token=chat_token, max_runs=args.max_runs, max_body=args.max_body)
    agent.runs(limit=1)
    if app.service.workers:
        say(f"Runs go to the workers: start some with `plainloop worker {args.app}`.")
    else:
        block_on(check_models(agent))  # a missing key or price is refused now
    return _serve(app, args, chat_token)


def mcp(args: argparse.Namespace) -> int:
    """Serve an app as one MCP tool, on standard input and output."""
    from plainloop.mcp_server.stdio import serve_stdio
    from plainloop.service import Caller, RunService

    if min(args.max_runs, args.max_body) < 1:
        raise SetupError("The limits on runs and on bytes must be 1 or more.")
    with contextlib.redirect_stdout(sys.stderr):  # the client reads standard output
        agent = apps.load(args.app, args.store, args.model)
    agent.runs(limit=1)
    workers = has_queue(agent.journal)
    if workers:
        say(f"Runs go to the workers: start some with `plainloop worker {args.app}`.")
    else:
        block_on(check_models(agent))
    service = RunService(agent, workers=workers, max_runs=args.max_runs)
    serve_stdio(service, Caller(args.user, staff=not args.user), args.max_body)
    return 0


def _serve(app: "App", args: argparse.Namespace, chat_token: str | None = None) -> int:
    try:
        from plainloop.web import pages, server
    except ModuleNotFoundError as error:
        raise missing_extra("web", "The web app") from error

    pages.warm_up()
    with server.listen(args.host, args.port) as listener:
        host, port = listener.getsockname()[:2]
        address, access = ipaddress.ip_address(host), app.access
        if not address.is_loopback:
            if any(0 < len(token) < 16 for token in (access.token, access.chat_token)):
                raise SetupError(
                    "Other machines could guess that token: use 16 characters or more."
                )
            say("Other machines can reach this, and it is plain HTTP: put a TLS proxy in front.")
        host = "localhost" if address.is_unspecified else f"[{host}]" if ":" in host else host
        # A token that the user chose is not printed, since output often ends up in a log.
        token = quote(access.token) if access.generated else "<PLAINLOOP_TOKEN>"
        out(f"Open http://{host}:{port}/?token={token}")
        if chat_token:
            out(f"An application that only chats can use the key {chat_token}")
        server.serve(app, listener)
    return 0
