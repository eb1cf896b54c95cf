"""The commands for more than one machine: worker and copy."""

import argparse
import asyncio
import logging
import signal
from typing import TYPE_CHECKING

from plainloop._util.redaction import redact
from plainloop.cli import apps
from plainloop.cli.options import Commands, add_command
from plainloop.cli.terminal import out_either, say
from plainloop.errors import SetupError
from plainloop.journal import default_store, is_in_memory, is_postgres

if TYPE_CHECKING:
    from plainloop.agent import Agent


def add_commands(commands: Commands) -> None:
    add = add_command(commands, worker, json=False).add_argument
    add("app", metavar="APP", help="all of its agents, or with :name only that one")
    add("--concurrency", type=int, default=100, metavar="N", help="runs at once (default: 100)")

    add = add_command(commands, copy).add_argument
    add("source", metavar="SOURCE", help="the SQLite file")
    add("target", metavar="URL", nargs="?", help="default: --store, or PLAINLOOP_STORE")


def worker(args: argparse.Namespace) -> int:
    """Do submitted runs, until stopped."""
    if args.concurrency < 1:
        raise SetupError("--concurrency must be 1 or more.")
    # An agent with no model is a sub-agent, which works with its parent's.
    found = apps.load_all(args.app, args.store)
    agents = [agent for agent in found if agent.model or not agent.needs_model] or found
    if len({agent.name for agent in agents}) < len(agents):
        raise SetupError(
            f"Two agents in {args.app} have the same name: give each its own with name=, or "
            f"choose one as {args.app}:NAME."
        )
    if all(is_in_memory(agent.journal) for agent in agents):
        raise SetupError('No run can reach a worker in ":memory:": give --store a file or URL.')
    logger = logging.getLogger("plainloop")
    logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(_TerminalHandler())
    asyncio.run(_work(agents, args.concurrency))
    return 0


async def _work(agents: "list[Agent]", concurrency: int) -> None:
    from plainloop.worker.feeding import work
    from plainloop.worker.worker import Worker

    this_worker = Worker(agents, concurrency)
    loop = asyncio.get_running_loop()

    def leave(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
        loop.call_soon_threadsafe(this_worker.leaving.set)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, leave)
    try:
        await work(this_worker)
    finally:
        for agent in agents:
            await agent.aclose()


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(redact(self.format(record)))


def copy(args: argparse.Namespace) -> int:
    """Copy a SQLite store, with its memory, into PostgreSQL."""
    url = args.target or args.store or default_store()
    if not is_postgres(url):
        raise SetupError("Write it as: plainloop copy store.db postgresql://host/database")
    from plainloop.worker.copying import copy_store

    added = asyncio.run(copy_store(args.source, url))
    out_either(args.json, added, "Runs copied: {runs}. Facts: {facts}.".format(**added))
    return 0
