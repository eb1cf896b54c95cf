"""Running a command under bubblewrap, with only the system's programs and one folder."""

import asyncio
import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from plainloop._util.aio import in_thread
from plainloop.errors import ToolError
from plainloop.journal.sqlite.database import store_files
from plainloop.toolbox.folder import Folder

MAX_COMMAND_BYTES = 100_000
MAX_ENTRIES = 500_000  # in the folder, which is searched for secrets before each command
MAX_MASKS = 1500  # bubblewrap takes at most 9,000 arguments
HEAD_BYTES = 16_000
TAIL_BYTES = 8_000
TEMPORARY_BYTES = 1_000_000_000

INSIDE = "/workspace"
_STARTED = b"\x01"  # the sandbox prints it first, so a failure before it means that nothing ran
_SYSTEM = (
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64",
    "/etc/alternatives", "/etc/ld.so.cache", "/etc/fonts", "/etc/matplotlibrc",
)  # fmt: skip
_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8"}
_GITS_OWN = (".git", ".gitignore", ".gitattributes")  # readable, or git would not work
_HOLDS_A_TOKEN = re.compile(rb"https?://[^/\s]+@|extraheader|password", re.IGNORECASE)
_REMEDY = (
    "Commands run only on Linux, under bubblewrap. Install it, as with `apt install bubblewrap`, "
    "and allow it unprivileged user namespaces, which Ubuntu 24.04 and most containers restrict."
)


async def run_confined(folder: Folder, command: str, *, writable: bool, timeout: float) -> str:
    """Run a shell command in the folder, and return its output and its exit status."""
    if not command.strip() or "\0" in command or len(command.encode()) > MAX_COMMAND_BYTES:
        raise ToolError(f"Give a command of 1 to {MAX_COMMAND_BYTES:,} bytes, with no NUL in it.")
    if not (program := shutil.which("bwrap")):
        raise ToolError(f"The command did not run. {_REMEDY}")
    options = await in_thread(_options, folder, writable)
    shell = shutil.which("bash", path=_ENVIRONMENT["PATH"]) or "/bin/sh"
    launch = ["/bin/sh", "-c", 'printf "\\001"; exec "$0" -c "$1"', shell, command]
    try:
        process = await asyncio.create_subprocess_exec(
            program,
            *options,
            *launch,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=_ENVIRONMENT,
        )
    except OSError as error:
        raise ToolError(f"The command did not run ({error.strerror}). {_REMEDY}") from None

    output = _Output()
    try:
        async with asyncio.timeout(timeout):
            await output.read_all(process)
    except TimeoutError:
        raise ToolError(
            f"The command was ended after {timeout:g} seconds. What it had changed by then stays "
            f"changed. Its output ends with:\n{output.text[-500:]}"
        ) from None
    finally:
        # All of the command's processes die with it, and only then does the pipe close.
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await output.read_all(process)
    if not output.has_started:
        raise ToolError(f"The command did not run. {_REMEDY} It said: {output.text[:300]}")
    status = f"\n[Exit status {process.returncode}.]" if process.returncode else ""
    return (output.text.rstrip("\n") + status).lstrip("\n") or "[No output.]"


class _Output:
    """The start and the end of what a command prints, however much that is."""

    def __init__(self) -> None:
        self._head = b""
        self._tail = b""
        self._size = 0

    async def read_all(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout
        while chunk := await process.stdout.read(65_536):
            room = HEAD_BYTES - len(self._head)
            self._head += chunk[:room]
            self._tail = (self._tail + chunk[room:])[-TAIL_BYTES:]
            self._size += len(chunk)
        await process.wait()

    @property
    def has_started(self) -> bool:
        return _STARTED in self._head

    @property
    def text(self) -> str:
        left_out = self._size - len(self._head) - len(self._tail)
        gap = f"\n[{left_out:,} bytes left out.]\n".encode() if left_out else b""
        return (self._head.replace(_STARTED, b"", 1) + gap + self._tail).decode(errors="replace")


def _options(folder: Folder, writable: bool) -> list[str]:
    root = Path(os.path.realpath(folder.root))
    options = ["--unshare-all", "--new-session", "--die-with-parent", "--cap-drop", "ALL"]
    options += ["--hostname", "workspace", "--proc", "/proc", "--dev", "/dev"]
    options += ["--size", str(TEMPORARY_BYTES), "--tmpfs", "/tmp"]
    for path in _SYSTEM:
        options += ["--ro-bind-try", path, path]
    options += ["--bind" if writable else "--ro-bind", str(root), INSIDE, "--chdir", INSIDE]

    read_only, masked = _protected(folder, root)
    if len(read_only) + len(masked) > MAX_MASKS:
        raise ToolError(f"The command did not run: the folder has over {MAX_MASKS:,} hidden files.")
    for each in _above_stores(root) if writable else ():  # a mount point cannot be renamed
        options += ["--bind", str(each), f"{INSIDE}/{each.relative_to(root)}"]
    for each in read_only:
        options += ["--ro-bind", str(each), f"{INSIDE}/{each.relative_to(root)}"]
    for each in masked:
        inside = f"{INSIDE}/{each.relative_to(root)}"
        if each.is_dir():
            options += ["--tmpfs", inside, "--remount-ro", inside]
        else:
            options += ["--dev-bind", "/dev/null", inside]
    return [*options, "--remount-ro", "/", "--"]


def _above_stores(root: Path) -> list[Path]:
    """List the inner folders that lead to a store, which is known and hidden by its path."""
    above = {parent for file in store_files() for parent in file.parents}
    return sorted(each for each in above if root in each.parents and each.is_dir())


def _protected(folder: Folder, root: Path) -> tuple[list[Path], list[Path]]:
    """Find what a command may only read, and what it may not even read."""
    read_only, masked, others = list[Path](), set[Path](), dict[int, list[str]]()
    stores = set(map(str, store_files()))
    for entry, is_unreadable in _walk(folder, root, stores):
        if entry.name in _GITS_OWN and not entry.is_symlink():
            read_only.append(Path(entry.path))
            config = Path(entry.path, "config")
            if config.is_file() and _HOLDS_A_TOKEN.search(config.read_bytes()):
                masked.add(config.resolve())
        elif is_unreadable or entry.path in stores or folder.hides(entry.name):
            masked.add(Path(os.path.realpath(entry.path)))  # of a link, what it leads to
        elif entry.is_file(follow_symlinks=False):
            others.setdefault(entry.inode(), []).append(entry.path)
        elif not (entry.is_symlink() or entry.is_dir()):  # a socket would lead out of the sandbox
            masked.add(Path(entry.path))
    masked = {each for each in masked if root in each.parents and each.exists()}
    hard_links = [path for each in masked for path in others.get(each.stat().st_ino, ())]
    masked.update(map(Path, hard_links))
    read_only = [each for each in read_only if masked.isdisjoint(each.parents)]
    return read_only, sorted(each for each in masked if masked.isdisjoint(each.parents))


def _walk(folder: Folder, root: Path, stores: set[str]) -> Iterator[tuple[os.DirEntry[str], bool]]:
    """Yield each entry outside hidden folders, and whether it is a folder that we cannot list."""
    try:
        waiting = list(os.scandir(root))
    except OSError as error:
        raise ToolError(
            f"The command did not run: the folder is shut ({error.strerror})."
        ) from None
    for count, entry in enumerate(waiting):
        if count > MAX_ENTRIES:
            raise ToolError(f"The command did not run: the folder has over {MAX_ENTRIES:,} files.")
        is_unreadable = False
        is_skipped = folder.hides(entry.name) or entry.name in _GITS_OWN or entry.path in stores
        if entry.is_dir(follow_symlinks=False) and not is_skipped:
            # A command could shut a folder, and open it again once we have passed it over.
            is_unreadable = not os.access(entry.path, os.R_OK | os.X_OK)
            waiting += [] if is_unreadable else os.scandir(entry.path)
        yield entry, is_unreadable
