"""`plainloop new DIR`: a small working project."""

import argparse
from importlib import resources
from pathlib import Path

from plainloop.cli.options import Commands, add_command
from plainloop.cli.terminal import out
from plainloop.errors import SetupError


def add_commands(commands: Commands) -> None:
    add_command(commands, new, json=False).add_argument("folder", metavar="DIR", type=Path)


def new(args: argparse.Namespace) -> int:
    """Write a small project: an agent, a test and a few eval cases."""
    folder: Path = args.folder
    templates = (resources.files("plainloop.cli") / "new_project").iterdir()
    files = {folder / each.name.removesuffix(".txt"): each for each in templates}
    if taken := [file for file in files if file.exists()]:
        raise SetupError(f"{taken[0]} exists, so nothing was written: choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, template in files.items():
            file.write_bytes(template.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot write to {folder} ({error.strerror}): choose another.") from None
    out(
        f"Wrote {', '.join(sorted(file.name for file in files))} in {folder}. Start with README.md."
    )
    return 0
