"""From a command, a URL or an `mcpServers` file to the servers that it names."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
from yarl import URL

from plainloop._util.json_repair import parse_json
from plainloop._util.redaction import conceal, redact
from plainloop.errors import SetupError

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Mapping[str, Any]

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_SECRET_NAME = re.compile(r"key|token|secret|pass|pwd|auth(?!or_)|credential|cookie", re.I)
_TOKEN = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w+=-]{16,}", re.ASCII)


class Entry(msgspec.Struct):
    name: str
    connect_timeout: float
    command: str = ""
    args: list[str | int] = []
    env: dict[str, str | int | float | bool] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}
    type: str = ""  # once read: "stdio", "http" or "sse"


def read(
    source: Source, headers: Mapping[str, str] | None, env: Mapping[str, str] | None, timeout: float
) -> list[Entry]:
    entries = []
    for name, given in _servers(source).items():
        try:
            url = given.get("url") or given.get("serverUrl") or given.get("httpUrl") or ""
            entry = msgspec.convert(
                given | {"name": name, "url": url, "connect_timeout": timeout}, Entry
            )
            if not (entry.command or URL(entry.url).host):
                raise ValueError('it needs a "command" or an http(s) "url"')
        except ValueError as error:
            raise SetupError(f"Correct the settings of the MCP server {name}: {error}.") from None
        sse = entry.type.lower() == "sse" or (not entry.type and URL(url).name == "sse")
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


def _servers(source: Source) -> dict[str, dict[str, Any]]:
    if isinstance(source, Mapping):
        return _configured(source, "The MCP configuration")
    if isinstance(source, str | os.PathLike):
        text = os.fspath(source).strip()
        if url := re.match(r"(https?://)(?:[^/?#]*@)?([^/?#]*)", text, re.I):
            return {url[1] + url[2]: {"url": text}}  # the rest of it may hold a key
        if text.lower().endswith(".json") and (" " not in text or os.path.isfile(text)):
            try:
                saved = Path(text).expanduser().read_text("utf-8-sig")
                content = parse_json(re.sub(r"(?m)^[ \t]*//.*", "", saved))
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", error)
                raise SetupError(f"{text} must be a UTF-8 file of JSON: {cause}.") from None
            return _configured(content, text)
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


def _configured(content: Any, where: str) -> dict[str, dict[str, Any]]:
    servers = isinstance(content, Mapping) and content.get("mcpServers", content.get("servers"))
    if not (isinstance(servers, dict) and all(isinstance(s, dict) for s in servers.values())):
        raise SetupError(
            f'{where} must look like {{"mcpServers": {{"name": {{"command": ...}}}}}}.'
        )
    return {name: _expand(given) for name, given in servers.items() if not given.get("disabled")}


def _expand(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _expand(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_expand, value))
    return _VARIABLE.sub(_look_up, value) if isinstance(value, str) else value


def _look_up(variable: re.Match[str]) -> str:
    if (value := os.environ.get(variable[1], variable[2])) is None:
        raise SetupError(f"Set {variable[1]} in the environment: the MCP configuration uses it.")
    return value


def _conceal_secrets(entry: Entry) -> None:
    """Not every setting: blanking a folder or a time zone would garble the results."""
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
