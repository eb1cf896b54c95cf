"""Cases from a CSV file, as a spreadsheet saves it. Each row becomes the fields of a case."""

import ast
import csv
import difflib
import io
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plainloop._util.text import plain
from plainloop.errors import SetupError
from plainloop.evals.cases import Case, RecallCase, Turn
from plainloop.messages import Json

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 50

_FIELDS = (*Case.__struct_fields__, *RecallCase.__struct_fields__, "turn", "resume")
_KEY_FIELDS = {"goal", "query", "simulated_user"}
_TEXT_LISTS = ("answer_contains", "answers", "facts", "expected", "sends")
_JSON_FIELDS = ("history", "metadata", "turns")
_NUMBERS = ("turn", "max_turns", "k")
_NAME = r"[\w.-]+"
_NAMES = re.compile(rf"{_NAME}(\s*[,;，；、]\s*{_NAME})*[,;]?")
_CALL = re.compile(rf"({_NAME})\s*(\(.*\))")
# What a spreadsheet leaves of a long number, or of a formula that failed.
_MANGLED = re.compile(r"\d([.,]\d+)?E\+\d\d|#(NAME\?|REF!|VALUE!|N/A|DIV/0!|NUM!)")


def is_csv(file: str | os.PathLike[str]) -> bool:
    return Path(file).suffix.lower() in (".csv", ".tsv")


class Sheet:
    """Its header is the first row that names a goal, and that row shows the delimiter."""

    def __init__(self, file: str | os.PathLike[str], text: str) -> None:
        self._file = file
        self._text = text
        self._delimiter, self._header_line, self._header = self._find_header()
        self._columns: dict[int, str] = {}  # the field of each column that is read
        self.unread: list[str] = []  # the names of the others, such as remarks
        self._filled = {  # the columns that have any text below the header
            index
            for line, cells in self._rows(self._delimiter)
            for index, cell in enumerate(cells)
            if cell and line > self._header_line
        }
        for index, title in enumerate(self._header):
            self._read_title(index, title)

    def cases(self) -> Iterator[tuple[int, Json]]:
        """Yield each case after its line. A row whose turn is above 1 goes on with the last."""
        rows: list[tuple[int, Json]] = []
        for line, cells in self._rows(self._delimiter, strict=True):
            if line <= self._header_line or cells == self._header:
                continue
            if not (fields := self._fields(line, cells)):
                continue
            turn = fields.pop("turn", None) or 1
            if turn == 1 and rows:
                yield self._joined(rows)
                rows = []
            if turn != len(rows) + 1:
                raise self._error(
                    line, f"turn {turn} does not follow turn {turn - 1}; count from 1"
                )
            rows.append((line, fields))
        if rows:
            yield self._joined(rows)

    def _find_header(self) -> tuple[str, int, list[str]]:
        found = []
        for delimiter in DELIMITERS:
            for line, cells in itertools.islice(self._rows(delimiter), MAX_TITLE_ROWS):
                names = set(map(_field_name, cells))
                if names & _KEY_FIELDS:
                    found.append((delimiter, line, cells))
        if not found:
            raise SetupError(
                f"{self._file} has no header: above the cases, name one column goal, and others "
                "such as calls and answer_contains."
            )
        # A title may be the word "Goal" too, so the row that names the most fields wins.
        return max(found, key=lambda each: (_count_fields(each[2]), len(each[2]) > 1, -each[1]))

    def _rows(self, delimiter: str, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Yield each row that has any text, after the line on which it starts."""
        lines = io.StringIO(self._text, newline=None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells]):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise self._error(line, f"not valid CSV ({error}); check its quotes") from None

    def _read_title(self, index: int, title: str) -> None:
        name = _field_name(title)
        if name in self._columns.values():
            raise self._error(self._header_line, f"two columns are named {name}; keep one")
        if name in _FIELDS:
            self._columns[index] = name
        elif near := _near_miss(name):
            raise self._error(self._header_line, f"there is no field {title!r}; write {near}")
        elif title:
            self.unread.append(title)
        elif index in self._filled:
            self.unread.append(f"column {index + 1}, which has no name")

    def _fields(self, line: int, cells: list[str]) -> Json:
        if any(cells[len(self._header) :]):
            problem = (
                f"it has more cells than the header; quote a text that holds {self._delimiter!r}"
            )
            raise self._error(line, problem)
        fields = {}
        for index, name in self._columns.items():
            if index < len(cells) and cells[index]:
                try:
                    fields[name] = _value(name, cells[index])
                except (ValueError, RecursionError) as error:
                    raise self._error(line, str(error), name) from None
        return fields

    def _joined(self, rows: list[tuple[int, Json]]) -> tuple[int, Json]:
        if len(rows) == 1:
            return rows[0]
        case: Json = {"turns": []}
        for line, fields in rows:
            case["turns"].append({k: v for k, v in fields.items() if k in Turn.__struct_fields__})
            for name in fields.keys() - Turn.__struct_fields__:
                if case.setdefault(name, fields[name]) != fields[name]:
                    raise self._error(line, "an earlier turn has another; give it once", name)
        return rows[0][0], case

    def _error(self, line: int, problem: str, field: str = "") -> SetupError:
        column = f", field {field}" if field else ""
        return SetupError(f"{self._file}, line {line}{column}: {problem}.")


def _field_name(title: str) -> str:
    """Spell "Answer contains", "answerContains" and "Goal *" as their fields."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title)
    return re.sub(r"[\W_]+", "_", plain(spaced)).strip("_")


def _count_fields(cells: list[str]) -> int:
    return len(set(map(_field_name, cells)).intersection(_FIELDS))


def _near_miss(name: str) -> str | None:
    """Find the field that a column was meant to be, so that no check is dropped in silence."""
    if name.startswith("expected_"):  # such as expected_answer
        meant = difflib.get_close_matches(name.removeprefix("expected_"), _FIELDS, 1, 0.8)
        return "answer_contains" if meant in ([], ["answers"]) else meant[0]
    near = difflib.get_close_matches(name, _FIELDS, 1, 0.85)
    if near == ["answers"]:
        return "answer_contains for a check, or answers for what the user replies"
    return near[0] if near else None


def _value(field: str, cell: str) -> Any:
    if _MANGLED.fullmatch(cell):
        raise ValueError(f"the spreadsheet has made {cell} of it; format the column as text")
    if field in _NUMBERS:
        if not (whole := re.fullmatch(r"(\d+)([.,]0+)?", cell)):
            raise ValueError(f"{cell!r} is not a whole number")
        return int(whole[1])
    if field == "resume":
        if plain(cell) not in ("true", "yes", "false", "no"):
            raise ValueError("write true, or leave it empty")
        return plain(cell) in ("true", "yes")
    lines = [line.strip() for line in cell.split("\n") if line.strip()]
    if field in _JSON_FIELDS or (field in ("state", "calls") and cell[0] in "[{"):
        return _json(cell)
    if field == "calls":
        return [call for line in lines for call in _calls(line)]
    if cell.startswith('["') and field in (*_TEXT_LISTS, "never_calls"):
        return _json(cell)
    if field == "never_calls":
        return [call["name"] for line in lines for call in _calls(line, names_only=True)]
    return lines if field in _TEXT_LISTS else cell


def _json(cell: str) -> Any:
    try:
        return json.loads(cell)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON ({error.msg})") from None


def _calls(line: str, *, names_only: bool = False) -> list[Json]:
    """Read names of tools, or one call as a trace shows it: refund(order_id="A1", amount=149)."""
    if _NAMES.fullmatch(line):
        return [{"name": name} for name in re.findall(_NAME, line)]
    if names_only:
        raise ValueError(f"{line!r} is no list of tools; write their names, with commas between")
    problem = f'{line!r} is no call; write one a line, as in refund(order_id="A1", amount=149)'
    if not (found := _CALL.fullmatch(line)):
        raise ValueError(problem)
    try:
        call = ast.parse(f"call{found[2]}", mode="eval").body
        if not isinstance(call, ast.Call) or call.args or not isinstance(call.func, ast.Name):
            raise ValueError
        arguments = {
            each.arg: ast.literal_eval(_JsonWords().visit(each.value)) for each in call.keywords
        }
    except (SyntaxError, ValueError, TypeError, MemoryError):
        raise ValueError(problem) from None
    return [{"name": found[1], "arguments": arguments}]


class _JsonWords(ast.NodeTransformer):
    """Reads true, false and null among a call's arguments."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id))
