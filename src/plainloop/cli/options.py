"""The options that commands share."""

import argparse
from collections.abc import Callable
from typing import Any, TypeAlias

from plainloop._util.json_repair import parse_json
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


def json_object(option: str, text: str) -> dict[str, Any]:
    try:
        value = parse_json(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise SetupError(f"""{option} takes a JSON object, such as '{{"amount": 100}}'.""")
    return value
