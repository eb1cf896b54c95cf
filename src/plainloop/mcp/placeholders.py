"""Filling the ${...} placeholders of one entry of an MCP configuration."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plainloop.errors import SetupError

_PLACEHOLDER = re.compile(r"\$\{((?:[^{}]|\{[^{}]*\})*+)\}")
_VARIABLE = re.compile(r"(?:env:)?(\w+)(?::-(.*))?", re.DOTALL)
_EDITOR_FOLDERS = (".vscode", ".cursor")


class Placeholders:
    """Finds a variable in the entry's own `env` first, and then in the environment."""

    def __init__(self, own_env: Mapping[str, str], folder: Path) -> None:
        """Take the `folder` that holds the configuration file."""
        self._own_env = own_env
        workspace = folder.parent if folder.name in _EDITOR_FOLDERS else folder
        self._editor_values = {
            "workspaceFolder": str(workspace),
            "workspaceFolderBasename": workspace.name,
            "userHome": os.path.expanduser("~"),
            "pathSeparator": os.sep,
            "/": os.sep,
        }

    def fill(self, value: Any, inside: tuple[str, ...] = ()) -> Any:
        """Fill a text, or the texts in a list or dict. `inside` names the variables being read."""
        if isinstance(value, dict):
            return {key: self.fill(item, inside) for key, item in value.items()}
        if isinstance(value, list):
            return [self.fill(item, inside) for item in value]
        if isinstance(value, str):
            return _PLACEHOLDER.sub(lambda found: self._look_up(found[1], inside), value)
        return value

    def _look_up(self, placeholder: str, inside: tuple[str, ...]) -> str:
        if placeholder in self._editor_values:
            return self._editor_values[placeholder]
        variable = _VARIABLE.fullmatch(placeholder)
        if not variable:
            raise SetupError(
                f"The MCP configuration has ${{{placeholder}}}, which plainloop cannot fill: "
                "write ${NAME} there, and set NAME in the environment."
            )
        name, default = variable.groups()
        # In "PATH": "${PATH}:/opt/bin", the variable is the environment's.
        if name in self._own_env and name not in inside:
            return str(self.fill(self._own_env[name], (*inside, name)))
        if name in os.environ and (os.environ[name] or default is None):  # as in a shell
            return os.environ[name]
        if default is None:
            raise SetupError(f"Set {name} in the environment: the MCP configuration uses it.")
        return str(self.fill(default, inside))
