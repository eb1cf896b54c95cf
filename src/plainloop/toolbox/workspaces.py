"""A folder for a data or coding agent: read, search and edit its files, and run commands in it."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import pydantic_core

from plainloop._util.aio import in_thread
from plainloop.errors import SetupError, ToolError
from plainloop.messages import Media
from plainloop.toolbox.folder import (
    HIDDEN,
    MAX_BYTES,
    NOT_WRITTEN,
    Folder,
    as_tool_error,
    replace_file,
)
from plainloop.toolbox.sandbox import INSIDE, run_confined
from plainloop.tools.context import Context
from plainloop.tools.tool import Tool, tool

FolderPath = str | os.PathLike[str]
_Positive = Annotated[int, msgspec.Meta(ge=1, le=10**9)]

MAX_READ_BYTES = 200_000_000
MAX_LINES = 2000
MAX_LINE_CHARACTERS = 2000
MAX_MATCHES = 100
MAX_UNREAD = 10  # files that a search names, of those that it could not read

_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")
_NOT_TEXT = "The file is not UTF-8 text. Use a command on it."
_SHARED = (
    "All users of this server would share one workspace: give toolbox.workspace a function of the "
    "Context that names each user's folder, or pass shared=True."
)


def workspace(
    folder: FolderPath | Callable[[Context], FolderPath],
    *,
    untrusted: bool = True,
    shared: bool = False,
    hidden: Iterable[str] = HIDDEN,
    timeout: float = 60,
) -> list[Tool]:
    """Make the tools to list, read, search, write and edit files, and `shell` and `inspect`.

    Args:
        folder: A path, or a function of the Context that gives one. It is made if it is missing.
        untrusted: False if nothing in the folder comes from outsiders.
        shared: True if all users of a server are meant to work in this one folder.
        hidden: Patterns for the names of files and folders that are kept out of reach.
        timeout: The seconds that one command may take.
    """
    if isinstance(hidden, str):  # its letters would pass for patterns, and hide nothing
        raise SetupError('hidden must be a list, such as [*toolbox.HIDDEN, "payroll*"].')
    if not (isinstance(timeout, int | float) and 0 < timeout < 1e9):
        raise SetupError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    place = _Workspace(folder, tuple(hidden), timeout, may_be_served=shared or callable(folder))
    longest = timeout + 60  # a command's own limit comes first
    tools = [
        tool(place.list_files, read_only=True, untrusted=untrusted),
        tool(place.read_file, read_only=True, untrusted=untrusted),
        tool(place.search_files, read_only=True, untrusted=untrusted),
        tool(place.write_file, once=False, requires_approval=place.would_replace),
        tool(place.edit_file, once=False),
        tool(place.inspect, read_only=True, untrusted=untrusted, timeout=longest),
        tool(place.shell, once=False, untrusted=untrusted, timeout=longest),
    ]
    for each in tools:
        each.not_for_serving = "" if place.may_be_served else _SHARED
    return tools


class _Workspace:
    def __init__(
        self,
        folder: FolderPath | Callable[[Context], FolderPath],
        hidden: tuple[str, ...],
        timeout: float,
        *,
        may_be_served: bool,
    ) -> None:
        self._given = folder if callable(folder) else os.path.abspath(os.path.expanduser(folder))
        self._hidden = hidden
        self._timeout = timeout
        self._new: set[tuple[str, str]] = set()  # see Folder
        self.may_be_served = may_be_served

    def list_files(self, context: Context, path: str = ".") -> str:
        """List a folder. Use it to find a file's name. Fails outside the workspace.

        Args:
            path: A relative path. Leave it out for the top.
        """
        return self._folder(context).list_files(_relative(path))

    def read_file(
        self, context: Context, path: str, first_line: _Positive = 1, lines: _Positive = 200
    ) -> str | Media:
        """Read numbered lines of a file. Use it also to look at a picture. Fails if it is binary.

        Args:
            path: The file's relative path.
            first_line: The number of the line to start at, from 1.
            lines: How many lines to read.
        """
        file = self._file(context, path)
        if file.suffix.lower() in _PICTURES:
            return Media.from_file(file)
        count = min(lines, MAX_LINES)
        wanted = list(itertools.islice(_lines(file), first_line - 1, first_line + count))
        shown = [f"{number}\t{_cut(line)}" for number, line in wanted[:count]]
        if len(wanted) > count:
            shown.append(f"[More from first_line={first_line + count}.]")
        return "\n".join(shown) or f"The file has no line {first_line}."

    def search_files(self, context: Context, pattern: str, path: str = ".") -> str:
        """Find the lines that hold a text. Use it before you edit. Fails outside the workspace.

        Args:
            pattern: Plain text, in any letter case, or a regular expression.
            path: The relative path of a file or a folder. Leave it out for all files.
        """
        if not pattern:
            raise ToolError("The pattern is empty. Give the text to find.")
        folder, unread = self._folder(context), list[str]()
        top = folder.find(_relative(path))
        if not top.exists():
            raise ToolError("There is no such file or folder. Leave the path out for all files.")
        matches = _matches(folder, top, _line_test(pattern), unread)
        found = list(itertools.islice(matches, MAX_MATCHES + 1))
        if len(found) > MAX_MATCHES:
            found[-1] = "[There are more. Narrow the pattern or the path.]"
        found = found or ["No line matches."]
        if unread:
            names = ", ".join(unread[:MAX_UNREAD]) + ", and more" * (len(unread) > MAX_UNREAD)
            found.append(f"[Not searched, since they are not UTF-8 text or are too large: {names}]")
        return "\n".join(found)

    def write_file(self, context: Context, path: str, text: str) -> str:
        """Save a whole text file. Use it for a new one. Fails if the path is out of reach.

        Args:
            path: The file's relative path.
            text: The whole content of the file.
        """
        return self._folder(context).write_file(_relative(path), text, context)

    def would_replace(self, arguments: dict[str, Any], context: Context) -> bool:
        return self._folder(context).would_replace({"path": _relative(arguments["path"])}, context)

    def edit_file(self, context: Context, path: str, old: str, new: str) -> str:
        """Replace one passage of a file. Use it for any change. Fails unless `old` occurs once.

        Args:
            path: The file's relative path.
            old: The exact text to replace, without line numbers.
            new: The text to put in its place.
        """
        file = self._file(context, path)
        with as_tool_error(NOT_WRITTEN):
            if not old or file.stat().st_size > MAX_BYTES:
                raise ToolError(f"Give some old text, and a file of at most {MAX_BYTES:,} bytes.")
            data = file.read_bytes()
            if not (new.isascii() or _is_utf8(data)):  # it would hold two encodings
                raise ToolError(_NOT_TEXT)
            replace_file(file, _replaced(data, old, new))
        return f"Edited {path}."

    async def inspect(self, context: Context, command: str) -> str:
        """Run a shell command that only looks. Use it to count or compute. Fails to change files.

        Args:
            command: For bash, in the workspace, with no network. /tmp lasts for one command.
        """
        folder = await in_thread(self._folder, context)
        return await run_confined(folder, command, writable=False, timeout=self._timeout)

    async def shell(self, context: Context, command: str) -> str:
        """Run a shell command that may change files. Use inspect to look. Fails if it takes long.

        Args:
            command: For bash, in the workspace, with no network. /tmp lasts for one command.
        """
        folder = await in_thread(self._folder, context)
        return await run_confined(folder, command, writable=True, timeout=self._timeout)

    def _folder(self, context: Context) -> Folder:
        if context.served and not self.may_be_served:
            raise ToolError(_SHARED)
        path = Path(self._given(context) if callable(self._given) else self._given)
        if ".." in path.parts:  # as when a user's name is part of it
            raise ToolError("The workspace has no folder for this user.")
        folder = Folder(path, self._hidden)
        folder.new = self._new
        with as_tool_error(NOT_WRITTEN):
            os.makedirs(folder.root, exist_ok=True)
        return folder

    def _file(self, context: Context, path: str) -> Path:
        file = self._folder(context).find(_relative(path))
        if not file.is_file():
            raise ToolError("There is no such file. Use list_files to find its name.")
        return file


def _relative(path: str) -> str:
    """Accept a path as a command has printed it."""
    return "." + path.removeprefix(INSIDE) if f"{path}/".startswith(f"{INSIDE}/") else path


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    if file.stat().st_size > MAX_READ_BYTES:
        raise ToolError(f"The file is over {MAX_READ_BYTES:,} bytes. Use a command on it.")
    try:
        with as_tool_error("The file cannot be read"), file.open(encoding="utf-8-sig") as opened:
            for number, line in enumerate(opened, 1):
                if "\0" in line:
                    raise ToolError(_NOT_TEXT)
                yield number, line.removesuffix("\n")
    except UnicodeDecodeError:
        raise ToolError(_NOT_TEXT) from None


def _cut(line: str, length: int = MAX_LINE_CHARACTERS) -> str:
    return line if len(line) <= length else f"{line[:length]} [The line goes on.]"


def _line_test(pattern: str) -> Callable[[str], bool]:
    """Match as plain text, or with pydantic's regular expressions, which never backtrack."""
    plain = pattern.casefold()
    try:
        regular = pydantic_core.SchemaValidator(
            pydantic_core.core_schema.str_schema(pattern=pattern)
        )
    except pydantic_core.SchemaError:
        return lambda line: plain in line.casefold()
    return lambda line: plain in line.casefold() or regular.isinstance_python(line)


def _matches(
    folder: Folder, top: Path, holds: Callable[[str], bool], unread: list[str]
) -> Iterator[str]:
    """Yield the lines that match, and add to `unread` each file that may hold others."""
    for name in _files_under(folder, top):
        try:
            file = folder.find(name)
        except (ToolError, OSError):  # it is hidden, or out of reach
            continue
        try:
            for number, line in _lines(file):
                if holds(line):
                    yield f"{name}:{number}: {_cut(line, 300)}"
        except (ToolError, OSError):
            if file.suffix.lower() not in _PICTURES:
                unread.append(name)


def _files_under(folder: Folder, top: Path) -> Iterator[str]:
    root = os.path.realpath(folder.root)
    if top.is_file():
        yield top.relative_to(root).as_posix()
    for here, folders, files in os.walk(top):
        folders[:] = sorted(name for name in folders if not folder.hides(name))
        yield from (Path(here, name).relative_to(root).as_posix() for name in sorted(files))


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data


def _replaced(data: bytes, old: str, new: str) -> bytes:
    """Replace the one place where `old` occurs with either kind of line end, which is kept."""
    lines = old.replace("\r\n", "\n").encode().split(b"\n")
    pattern = re.compile(rb"\r?\n".join(map(re.escape, lines)))
    first = pattern.search(data)
    if not first:
        raise ToolError("The old text is not in the file. Read the file, and copy it exactly.")
    after_start = first.start() + (2 if first[0].startswith(b"\r\n") else 1)
    if pattern.search(data, after_start):
        raise ToolError("The old text occurs more than once. Give more of the lines around it.")
    line_end = re.compile(rb"\r?\n")
    nearest = line_end.search(data, first.start()) or line_end.search(data)
    text = new.replace("\r\n", "\n").encode().replace(b"\n", nearest[0] if nearest else b"\n")
    return data[: first.start()] + text + data[first.end() :]
