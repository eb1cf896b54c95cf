"""Files under one folder, and a memo."""

import codecs
import contextlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from plainloop._util.text import read_text
from plainloop.errors import SetupError, ToolError
from plainloop.journal.sqlite.database import store_files
from plainloop.tools.context import Context
from plainloop.tools.tool import Tool, tool

MAX_BYTES = 5_000_000
MAX_ENTRIES = 1000

NOT_WRITTEN = "Nothing was written"
_UNUSABLE = "That path cannot be used"
_NOT_TEXT = "The file is not UTF-8 text. Ask the user to save it so."

# Dot files (.env, .git, the .plainloop store), and the usual names of keys and of other stores.
HIDDEN = (
    ".*", "*.env", "*.pem", "*.key", "*.p12", "*.pfx", "id_rsa*", "id_ecdsa*", "id_ed25519*",
    "credentials", "credentials.*", "secrets", "secrets.*", "*mcp*.json",
    "*.db", "*.db-*", "*.sqlite*",
)  # fmt: skip


class Folder:
    def __init__(self, root: str | os.PathLike[str], hidden: Iterable[str] = ()) -> None:
        self.root, self.hidden = os.path.abspath(os.path.expanduser(root)), tuple(hidden)
        self.new: set[tuple[str, str]] = set()  # let past the gate because no such file existed

    def find(self, path: str) -> Path:
        """Find where a path really leads. Both the way there and the end must be allowed."""
        root = Path(os.path.realpath(self.root))
        asked = Path(os.path.abspath(root / path.replace("\\", "/")))
        # Its spelling first, since on Windows merely resolving //host/share contacts that host.
        if "\0" in path or not asked.is_relative_to(root):
            raise ToolError("That path is outside the folder. Give a relative one inside it.")
        real = Path(os.path.realpath(asked))
        # At a loop of links, realpath gives up and leaves the rest unresolved.
        if not real.is_relative_to(root) or real != Path(os.path.realpath(real)):
            raise ToolError("That path is a link that leads outside the folder.")
        names = asked.relative_to(root).parts + real.relative_to(root).parts
        if any(map(self.hides, names)) or not store_files().isdisjoint([real, *real.parents]):
            raise ToolError("That path is hidden, because it may hold secrets or settings.")
        with as_tool_error(_UNUSABLE):
            exists = real.exists()
        if exists and not real.is_dir() and (not real.is_file() or real.stat().st_nlink > 1):
            raise ToolError("That path is a device, a pipe or a hard link, and not a plain file.")
        return real

    def hides(self, name: str) -> bool:
        name = name.split(":")[0].rstrip(". ").casefold()  # to Windows, "a.key.:x" is in "a.key"
        return any(fnmatchcase(name, pattern.casefold()) for pattern in self.hidden)

    def list_files(self, path: str = ".") -> str:
        """List a folder. Use it to find a file's name. Fails outside the working folder.

        Args:
            path: A relative path. Leave it out for the top.
        """
        if not (folder := self.find(path)).is_dir():
            raise ToolError("There is no such folder. Leave the path out to list the top.")
        with as_tool_error(_UNUSABLE), os.scandir(folder) as entries:
            names = sorted(_listed_name(entry) for entry in entries if not self.hides(entry.name))
        more = f"\n[And {len(names) - MAX_ENTRIES:,} more.]" if len(names) > MAX_ENTRIES else ""
        return "\n".join(names[:MAX_ENTRIES]) + more or "The folder is empty."

    def read_file(self, path: str) -> str:
        """Read a text file. Use it to see its content. Fails if missing, binary or out of reach.

        Args:
            path: The file's name or relative path, exactly as given.
        """
        if not (file := self.find(path)).is_file():
            raise ToolError("There is no such file. Use list_files to find its name.")
        if file.stat().st_size > MAX_BYTES:
            raise ToolError(f"The file is over the limit of {MAX_BYTES:,} bytes.")
        try:
            text = read_text(file)
        except SetupError as error:  # its message has the full path, which the model need not see
            if isinstance(error.__cause__, OSError):
                raise ToolError(f"The file cannot be read ({error.__cause__.strerror}).") from None
            raise ToolError(_NOT_TEXT) from None
        if "\0" in text:
            raise ToolError(_NOT_TEXT)
        if _uses_crlf(text.encode()):
            text = text.replace("\r\n", "\n")  # write_file puts them back
        return text or "The file is empty."

    def write_file(self, path: str, text: str, context: Context) -> str:
        """Save a text file. Use it when asked to. Replacing needs approval. Fails if out of reach.

        Args:
            path: The file's name or relative path, exactly as given.
            text: The whole content of the file.
        """
        must_be_new = (context.run_id, path) in self.new
        self.new.discard((context.run_id, path))
        data = text.encode()
        with as_tool_error(NOT_WRITTEN):
            file = self.find(path)
            if file.is_dir() or len(data) > MAX_BYTES:
                raise ToolError(f"Give a file's path, and at most {MAX_BYTES:,} bytes of text.")
            file.parent.mkdir(parents=True, exist_ok=True)
            if must_be_new or not file.exists():
                _create(file, data)
                return f"Created {path}."
            replace_file(file, _in_style_of(file, data))
            return f"Replaced {path}."

    def would_replace(self, arguments: dict[str, Any], context: Context) -> bool:
        """Tell whether the call needs approval, and note a file that must then be new."""
        call = (context.run_id, arguments["path"])
        try:
            exists = self.find(arguments["path"]).is_file()
        except (ToolError, OSError):
            return False  # the call will be refused, so nobody need be asked
        (self.new.discard if exists else self.new.add)(call)
        return exists


def _listed_name(entry: os.DirEntry[str]) -> str:
    # The entry's own is_dir raises on a loop of links.
    return f"{entry.name}/" if os.path.isdir(entry) else entry.name


@contextlib.contextmanager
def as_tool_error(words: str) -> Iterator[None]:
    """Report a failure without the full path. For a write, that says that it did not happen."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"{words} ({error.strerror}).") from None


def _uses_crlf(data: bytes) -> bool:
    return 0 < data.count(b"\r\n") == data.count(b"\n")


def _in_style_of(file: Path, data: bytes) -> bytes:
    """Give new content the file's line endings and byte-order mark, which the model never saw."""
    with file.open("rb") as opened:
        old = opened.read(MAX_BYTES)
    if _uses_crlf(old) and b"\r\n" not in data:
        data = data.replace(b"\n", b"\r\n")
    if old.startswith(codecs.BOM_UTF8) and not data.startswith(codecs.BOM_UTF8):
        data = codecs.BOM_UTF8 + data
    return data


def _create(file: Path, data: bytes) -> None:
    """Write a new file whole, or leave none."""
    opened = file.open("xb")  # fails if someone has made the file meanwhile
    try:
        with opened:
            opened.write(data)
    except OSError:
        file.unlink()
        raise


def replace_file(file: Path, data: bytes) -> None:
    """Replace a file in one step, so that a crash or a full disk leaves the old content."""
    draft = file.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        draft.touch(0o600, exist_ok=False)
        _copy_owner(file, draft)
        shutil.copymode(file, draft)
        draft.write_bytes(data)
        draft.replace(file)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def _copy_owner(source: Path, target: Path) -> None:
    if sys.platform != "win32":
        status = source.stat()
        with contextlib.suppress(OSError):  # only root may give a file away
            os.chown(target, -1, status.st_gid)
            os.chown(target, status.st_uid, -1)


def files(
    folder: str | os.PathLike[str] = ".", *, hidden: Iterable[str] = HIDDEN, untrusted: bool = True
) -> list[Tool]:
    """Make `list_files`, `read_file` and `write_file`, confined to a folder.

    Args:
        hidden: Patterns for the names of files and folders that are kept out of reach.
        untrusted: False if nothing in the folder comes from outsiders.
    """
    if isinstance(hidden, str):  # its letters would pass for patterns, and hide nothing
        raise SetupError('hidden must be a list, such as [*toolbox.HIDDEN, "payroll*"].')
    place = Folder(folder, hidden)
    return [
        tool(place.list_files, read_only=True, untrusted=untrusted),
        tool(place.read_file, read_only=True, untrusted=untrusted),
        tool(place.write_file, requires_approval=place.would_replace),
    ]


def memo(path: str | os.PathLike[str] = "memo.md") -> Tool:
    """Make `add_memo`, which appends a dated line to this file."""
    place, name = Folder(Path(path).parent), Path(path).name

    def add_memo(text: str) -> str:
        """Add a dated note to the user's memo. Use it to note something down. Fails if empty.

        Args:
            text: The note, as a full sentence in the user's language.
        """
        if not text.strip():
            raise ToolError("The note is empty. Give its text.")
        line = f"- {datetime.now():%Y-%m-%d %H:%M} {' '.join(text.split())}"
        with as_tool_error(NOT_WRITTEN):
            file = place.find(name)
            file.parent.mkdir(parents=True, exist_ok=True)
            opened = file.open("a+b")
        with opened:  # a failure from here on may leave part of the line
            opened.seek(max(opened.tell() - 1, 0))
            start = "" if opened.read(1) in (b"", b"\n") else "\n"  # after an edit by hand
            opened.write(f"{start}{line}\n".encode())
        return f"Added to {name}: {line}"

    return tool(add_memo)
