"""Skills on disk: finding them, reading their front matter, and reading only inside them."""

import functools
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from plainloop._util.text import encodable, one_line, read_text
from plainloop.errors import SetupError, ToolError
from plainloop.messages import Media

log = logging.getLogger("plainloop")

MAX_DEPTH = 4  # of folders that group skills, and of those inside a skill that are listed
MAX_FILE_BYTES = 5_000_000
MAX_FRONT_MATTER = 20_000  # characters
MAX_DESCRIPTION = 4000  # characters. The format allows 1,024, and real skills have more.
MAX_FILES_LISTED = 50

_MAIN_FILES = ("SKILL.md", "skill.md")
_NOT_SEARCHED = ("node_modules", "__pycache__")
_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
# A field's first line, and the indented or empty lines after it.
_FIELD = re.compile(r"^(name|description):.*(?:\n(?:[ \t].*)?$)*", re.MULTILINE)


class Skill(NamedTuple):
    name: str
    description: str
    body: str
    folder: Path  # with links resolved

    def instructions(self) -> str:
        """Give the body, and the names of the files that it may refer to."""
        files = list(itertools.islice(self._files(self.folder), MAX_FILES_LISTED))
        if not files:
            return self.body
        return f"{self.body}\n\n[Files that load_skill can read: {encodable(', '.join(files))}]"

    def read(self, file: str) -> str | Media:
        """Read one of its files, or raise ToolError. No message names a path of this machine."""
        path = self._locate(file)
        if path is None:
            raise ToolError(f"The skill {self.name} has no file {file[:200]!r} in its folder.")
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise ToolError(f"{file} is too large: the limit is {MAX_FILE_BYTES:,} bytes.")
            return Media.from_file(path) if path.suffix.lower() in _PICTURES else read_text(path)
        except (OSError, SetupError):
            raise ToolError(f"{file} cannot be read as UTF-8 text, a picture or a PDF.") from None

    def _locate(self, file: str) -> Path | None:
        """Find a regular file inside the folder, other than a hidden one such as `.env`."""
        if Path(file).anchor:  # on Windows, even looking at a path can reach another machine
            return None
        try:
            path = (self.folder / file).resolve()
            parts = path.relative_to(self.folder).parts
            return path if path.is_file() and not any(map(_is_hidden, parts)) else None
        except (OSError, ValueError, RuntimeError):
            return None

    def _files(self, folder: Path, depth: int = 0) -> Iterator[str]:
        for path in _entries(folder):
            name = path.relative_to(self.folder).as_posix()
            if name not in _MAIN_FILES and self._locate(name):
                yield name
            elif depth < MAX_DEPTH and path.is_dir() and not path.is_symlink():
                yield from self._files(path, depth + 1)


def find_skills(folders: Iterable[Path]) -> dict[str, Skill]:
    """Read the skills in these folders, by name. Of two with one name, the first counts."""
    skills: dict[str, Skill] = {}
    for folder in folders:
        if not folder.is_dir():
            raise SetupError(f"There is no folder {folder} for Skills: check the path.")
        for file in _main_files(folder):
            try:
                skill = _read_skill(file)
            except SetupError as error:
                _warn_once(f"Left out a skill. {error}")
                continue
            if skills.setdefault(skill.name, skill).folder != skill.folder:
                _warn_once(f"Left out {file}: an earlier skill is named {skill.name} too.")
    return skills


@functools.lru_cache(1000)
def _warn_once(message: str) -> None:
    log.warning("%s", message)  # skills are read for each run


def _main_files(folder: Path, depth: int = 0) -> Iterator[Path]:
    entries = _entries(folder)
    if found := [path for path in entries if path.name in _MAIN_FILES and path.is_file()]:
        yield found[0]
    elif depth < MAX_DEPTH:
        for path in filter(Path.is_dir, entries):
            yield from _main_files(path, depth + 1)


def _entries(folder: Path) -> list[Path]:
    """List a folder in a fixed order, so that the prompt is the same on every machine."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        _warn_once(f"Cannot look for skills in {folder} ({error.strerror}).")
        return []
    return [folder / name for name in names if not (_is_hidden(name) or name in _NOT_SEARCHED)]


def _is_hidden(name: str) -> bool:
    return name.startswith(".")


def _read_skill(file: Path) -> Skill:
    folder = file.parent.resolve()
    if not file.resolve().is_relative_to(folder):
        raise SetupError(f"{file} is a link out of its folder: link the whole folder instead.")
    if file.stat().st_size > MAX_FILE_BYTES:
        raise SetupError(f"{file} has more than {MAX_FILE_BYTES:,} bytes: shorten it.")
    text = read_text(file).replace("\r\n", "\n")
    front = _FRONT_MATTER.match(text[:MAX_FRONT_MATTER])
    fields = _read_fields(front[1]) if front else {}
    description = one_line(fields.get("description", ""), MAX_DESCRIPTION)
    if not (front and description):
        raise SetupError(f"{file} has no description: give it one, between two lines of ---.")
    name = one_line(fields.get("name") or folder.name, 200)
    body = text[front.end() :].strip() or description
    return Skill(encodable(name), encodable(description), body, folder)


def _read_fields(front_matter: str) -> dict[str, str]:
    """Read the YAML; or else each field alone, so that a mistake in another costs no skill."""
    fields = _texts_in(front_matter)
    for field in _FIELD.finditer(front_matter):
        if field[1] not in fields:
            as_written = field[0].partition(":")[2].strip()  # such as with an unquoted colon
            fields[field[1]] = _texts_in(field[0]).get(field[1], as_written)
    return fields


def _texts_in(document: str) -> dict[str, str]:
    try:
        fields = yaml.load(document, yaml.BaseLoader).items()  # it makes no objects
    except (yaml.YAMLError, AttributeError, RecursionError):
        return {}
    return {key: value for key, value in fields if isinstance(value, str)}
