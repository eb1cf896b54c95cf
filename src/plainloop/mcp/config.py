"""From a command, a URL or an `mcpServers` file to the servers that it names."""

import logging
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import msgspec
from yarl import URL

from plainloop._util.json_repair import parse_json
from plainloop._util.redaction import conceal, redact
from plainloop._util.text import read_text
from plainloop.errors import SetupError
from plainloop.mcp.placeholders import Placeholders

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Mapping[str, Any]
Protocol = Literal["modern", "legacy"]  # from 2026-07-28 on, and before it

log = logging.getLogger("plainloop")

_WITH_PLACEHOLDERS = ("command", "args", "cwd", "url", "serverUrl", "httpUrl", "headers", "type")
# Strings are matched whole, so that the // of a URL is not taken for a comment.
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*+"?)|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_SECRET_NAME = re.compile(r"key|token|secret|pass|pwd|auth(?!or_)|credential|cookie", re.I)
_TOKEN = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w+=-]{16,}", re.ASCII)


class Entry(msgspec.Struct):
    name: str
    connect_timeout: float
    protocol: Protocol | None = None  # the one to try first
    command: str = ""
    args: list[str | int | float] = []
    env: dict[str, str | int | float | bool] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}
    type: str = ""  # once read: "stdio", "http" or "sse"
    disabled_tools: list[str] = msgspec.field(default_factory=list, name="disabledTools")
    excluded_tools: list[str] = msgspec.field(default_factory=list, name="excludeTools")
    included_tools: list[str] | None = msgspec.field(default=None, name="includeTools")

    def offers(self, tool: str) -> bool:
        is_included = self.included_tools is None or tool in self.included_tools
        return is_included and tool not in (*self.disabled_tools, *self.excluded_tools)

    @property
    def variables(self) -> dict[str, str]:
        return {name: _variable_text(value) for name, value in self.env.items()}


def read_entries(
    source: Source,
    *,
    headers: Mapping[str, str] | None,
    env: Mapping[str, str] | None,
    timeout: float,
    protocol: Protocol | None,
) -> list[Entry]:
    """Read the servers that a source names, and conceal their secrets."""
    entries = []
    for name, given in _servers(source, env or {}).items():
        try:
            url = given.get("url") or given.get("serverUrl") or given.get("httpUrl") or ""
            ours = {"name": name, "url": url, "connect_timeout": timeout, "protocol": protocol}
            entry = msgspec.convert(given | ours, Entry)
            if not (entry.command or URL(entry.url).host):
                raise ValueError('it needs a "command" or an http(s) "url"')
            _read_as_a_shell_would(entry)
        except ValueError as error:
            raise SetupError(f"Correct the settings of the MCP server {name}: {error}.") from None
        kind = entry.type or given.get("transport") or given.get("transportType")
        is_named = kind and isinstance(kind, str)
        sse = (str(kind) if is_named else URL(url.rstrip("/")).name).lower() == "sse"
        entry.type = "stdio" if not url else "sse" if sse else "http"
        entry.headers |= headers or {}
        entry.env |= env or {}
        _conceal_secrets(entry)
        entry.name = redact(name)
        entries.append(entry)
    urls = sum(bool(entry.url) for entry in entries)
    if (headers and urls > 1) or (env and len(entries) - urls > 1):
        raise SetupError(
            "headers= and env= would give one server's key to the others: put each setting in "
            "its server's entry, where ${NAME} reads the environment."
        )
    return entries


def _read_as_a_shell_would(entry: Entry) -> None:
    """Expand ~ in the program and its folder, and split a command that holds its arguments."""
    entry.cwd = entry.cwd and os.path.expanduser(entry.cwd)
    program = os.path.expanduser(entry.command)
    is_one_name = os.path.isfile(os.path.join(entry.cwd or "", program)) or shutil.which(program)
    if " " in program.strip() and not (entry.args or is_one_name):
        program, *arguments = _split(entry.command)
        entry.args = [*arguments]
    entry.command = os.path.expanduser(program)


def _servers(source: Source, env: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    if isinstance(source, Mapping):
        return _configured(source, "The MCP configuration", env=env, folder=Path.cwd())
    if isinstance(source, str | os.PathLike):
        text = os.fspath(source).strip()
        if url := re.match(r"(https?://)(?:[^/?#]*@)?([^/?#]*)", text, re.I):
            return {url[1] + url[2]: {"url": text}}  # the rest of it may hold a key
        if text.lower().endswith((".json", ".jsonc")) and (" " not in text or os.path.isfile(text)):
            file = Path(text).expanduser()
            return _configured(_read_json(file), text, env=env, folder=file.absolute().parent)
        source = [text] if os.path.isfile(text) else _split(text)
    if not (isinstance(source, Sequence) and (words := list(map(str, source)))):
        raise SetupError("Give MCP a command, a URL, or the path of an mcpServers .json file.")
    # "npx -y @scope/server-git --token x" goes by the name "npx server-git".
    shown = [os.path.basename(word) for word in words if word not in ("-y", "-m")][:2]
    name = " ".join(word for word in shown if re.fullmatch(r"\w[\w.@ -]*", word))
    return {name: {"command": words[0], "args": words[1:]}}


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
    except ValueError:
        raise SetupError("The MCP command has an unclosed quote: pass it as a list.") from None


def _read_json(file: Path) -> Any:
    """Read JSON with the comments and trailing commas that editors allow."""
    text = read_text(file)
    text = _STRING_OR_COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    try:
        return parse_json(text)
    except ValueError as error:
        raise SetupError(f"Correct {file}, which is not valid JSON: {error}.") from None


def _configured(
    content: Any, where: str, *, env: Mapping[str, str], folder: Path
) -> dict[str, dict[str, Any]]:
    if isinstance(content, Mapping) and not content.keys() & {"mcpServers", "servers"}:
        content = content.get("mcp")  # as in VS Code's settings.json
    servers = isinstance(content, Mapping) and content.get("mcpServers", content.get("servers"))
    if not (isinstance(servers, dict) and all(isinstance(s, dict) for s in servers.values())):
        raise SetupError(
            f'{where} must look like {{"mcpServers": {{"name": {{"command": ...}}}}}}.'
        )
    return {
        name: _fill_entry(_without_nulls(given), env, folder)
        for name, given in servers.items()
        if not _is_switched_off(given)
    }


def _is_switched_off(given: dict[str, Any]) -> bool:
    """Tell whether an entry is off, in any editor's spelling."""
    return bool(given.get("disabled")) or False in (given.get("enabled"), given.get("isActive"))


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None}


def _fill_entry(given: dict[str, Any], env: Mapping[str, str], folder: Path) -> dict[str, Any]:
    """Fill the placeholders in the settings that are used. `env` overrides the entry's own."""
    if "envFile" in given:
        log.warning("An MCP entry's envFile is not read: put its variables in env.")
    own_env = given.get("env", {})
    if not isinstance(own_env, dict):
        return given  # to be refused with the other mistakes of shape
    texts = {name: _variable_text(value) for name, value in own_env.items()}
    placeholders = Placeholders(texts | dict(env), folder)
    filled = {key: placeholders.fill(given[key]) for key in _WITH_PLACEHOLDERS if key in given}
    filled["env"] = {
        name: placeholders.fill(value, (name,))
        for name, value in own_env.items()
        if name not in env
    }
    return given | filled


def _variable_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _conceal_secrets(entry: Entry) -> None:
    """Conceal what looks secret. Blanking a folder or a time zone would garble the results."""
    args = list(map(str, entry.args))
    flags = [(flag, value) for flag, value in pairwise(args) if flag[:1] == "-"]
    settings = [*entry.headers.items(), *entry.env.items(), *flags]
    settings += [("", part) for part in URL(entry.url).parts]
    for text in (entry.url, *args, *map(str, entry.env.values())):
        settings += re.findall(r"(?<![\w-])([\w-]+)=([^&;\s]+)", text)
        settings += [("password", found) for found in re.findall(r"://[^/:]*:([^/]+)@", text)]
    for name, value in settings:
        whole = str(value).strip()
        last_word = whole.rpartition(" ")[2]  # as in "Bearer ..."
        if _SECRET_NAME.search(name) or _TOKEN.fullmatch(last_word):
            conceal(whole)
            conceal(last_word)
