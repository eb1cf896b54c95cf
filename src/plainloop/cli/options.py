"""The options that commands share."""

import argparse
import os
from collections.abc import Callable
from typing import Any, TypeAlias

from plainloop._util.json_repair import parse_json
from plainloop.cli.terminal import say
from plainloop.errors import SetupError

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
Command = Callable[[argparse.Namespace], int]


def add_command(
    commands: Commands, command: Command, *, json: bool = True
) -> argparse.ArgumentParser:
    """Add a command that is named after its function, and described by its docstring."""
    about = command.__doc__
    parser = commands.add_parser(command.__name__.rstrip("_"), help=about, description=about)
    parser.set_defaults(command=command)
    parser.add_argument("--store", help="the store (default: the app's, or .plainloop/store.db)")
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


def missing_store(given: str | None) -> str | None:
    """Say what is wrong if the store that is named is no file, since it would look empty."""
    named = given or os.environ.get("PLAINLOOP_STORE")
    if not named or "://" in named or named.startswith("qdrant:"):
        return None
    exists = os.path.isfile(os.path.expanduser(named))
    return None if exists else f"There is no store at {named}: check the path."


def warn_of_missing_store(given: str | None) -> None:
    if problem := missing_store(given):
        say(problem)


def json_object(option: str, text: str) -> dict[str, Any]:
    try:
        value = parse_json(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise SetupError(f"""{option} takes a JSON object, such as '{{"amount": 100}}'.""")
    return value
