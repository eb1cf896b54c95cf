"""Tools to start with, and to copy the style of."""

import os
from pathlib import Path

from plainloop.toolbox.asking import ask_user
from plainloop.toolbox.calculator import calculate
from plainloop.toolbox.clock import current_time
from plainloop.toolbox.folder import HIDDEN, files, memo
from plainloop.toolbox.forecast import weather
from plainloop.toolbox.pages import fetch
from plainloop.toolbox.workspaces import workspace
from plainloop.tools.tool import Tool

__all__ = [
    "HIDDEN",
    "ask_user",
    "calculate",
    "current_time",
    "fetch",
    "files",
    "memo",
    "starter",
    "weather",
    "workspace",
]


def starter(folder: str | os.PathLike[str] = ".") -> list[Tool]:
    """Make all the starter tools, with the files and the memo under `folder`."""
    return [
        calculate,
        current_time,
        *files(folder),
        memo(Path(folder, "memo.md")),
        weather(),
        fetch(),
    ]
