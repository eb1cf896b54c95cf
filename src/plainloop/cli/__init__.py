"""The `plainloop` command. Answers go to standard output, and progress to standard error."""

import argparse
import contextlib
import io
import logging
import os
import sys
from collections.abc import Sequence

from plainloop.cli import evals, fleet, memory, new, probe, records, running, serving
from plainloop.cli.terminal import say
from plainloop.errors import PlainloopError, SetupError

EPILOG = """APP is file.py, file.py:name or module:name.
Exit status: 0 done, 1 failed or escalated, 2 wrong usage, 3 pending."""


def main(argv: Sequence[str] | None = None) -> int:
    sys.stdin = sys.stdin or io.StringIO()  # a service may start us without one
    if isinstance(sys.stdin, io.TextIOWrapper):  # a backspace may leave a part of a character
        with contextlib.suppress(io.UnsupportedOperation):  # it has been read from already
            sys.stdin.reconfigure(errors="replace")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a GBK console cannot show every character
            stream.reconfigure(errors="backslashreplace")
    # The commands print a summary themselves, so it need not be logged as well.
    logging.getLogger("plainloop").setLevel(logging.ERROR)

    parser = argparse.ArgumentParser("plainloop", description="Run LLM agents.", epilog=EPILOG)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (running, records, memory, evals, serving, fleet, probe, new):
        module.add_commands(commands)
    given = list(sys.argv[1:] if argv is None else argv)
    if len(given) > 2 and given[0] == "--store":
        given = [given[2], *given[3:], *given[:2]]
    # A command's own parser lets options stand between its arguments.
    if given and given[0] in commands.choices:
        args = commands.choices[given[0]].parse_intermixed_args(given[1:])
    else:
        args = parser.parse_args(given)

    try:
        status: int = args.command(args)
        sys.stdout.flush()
    except PlainloopError as error:
        say(f"plainloop: {error}")
        return 2 if isinstance(error, SetupError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `plainloop runs | head`
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status
