"""Reading cases. A mistake is refused with its file, line and field."""

import difflib
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import yaml

from plainloop._util.text import one_line, plain, read_text
from plainloop.errors import SetupError
from plainloop.evals import spreadsheets
from plainloop.evals.cases import ENDINGS, Case, Checks, ListedCall, RecallCase, SentMessage, Turn
from plainloop.messages import Json
from plainloop.runs.history import read_history

File = str | os.PathLike[str]
Cases = File | Iterable[Json]

MAX_VALUES = 1_000_000  # in one case, with its YAML aliases written out
_LISTS = (
    "calls",
    "never_calls",
    "answer_contains",
    "facts",
    "expected",
    "answers",
    "sends",
    "turns",
)
_NOT_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_NOT_SPACE = re.compile(r"\S")
_PLAINER_ERRORS = {  # than msgspec's words
    "matching regex|length >= 1": "it is empty; fill it in",
    r"\boutcome Invalid enum": "write one of done, pending and escalated",
}


def write_text(file: File, text: str, mode: str = "w") -> None:
    try:
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        with open(file, mode, encoding="utf-8", newline="") as opened:
            opened.write(text)
    except OSError as error:
        raise SetupError(f"Cannot write {file} ({error.strerror}): choose another path.") from None


def check_writable(file: File, source: File) -> None:
    existed = os.path.exists(file)
    if existed and os.path.samefile(file, source):
        raise SetupError(f"{file} holds the cases: write the report to another file.")
    write_text(file, "", "a")
    if not existed:
        os.remove(file)


def is_yaml(file: File) -> bool:
    return Path(file).suffix.lower() in (".yaml", ".yml")


def as_yaml(json_lines: list[str]) -> str:
    """Write cases as a YAML document of their own, which can follow any other."""
    listed = "\n".join(f"- {line}" for line in json_lines)
    return "---\n" + _NOT_IN_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", listed)


def read_cases(cases: Cases, tools: Collection[str] = ()) -> list[Case | RecallCase]:
    """Read cases, and give each a unique name. Refuse a name that nearly spells one of `tools`."""
    is_file = isinstance(cases, str | os.PathLike)
    found: dict[str, Case | RecallCase] = {}
    names = Counter[str]()
    for place, given, node in _entries(cases):
        try:
            case = _case(given, tools)
        except (ValueError, RecursionError) as error:
            problem, _, path = str(error).partition(" - at `$.")
            path = path.rstrip("`")
            for pattern, plainer in _PLAINER_ERRORS.items():
                if re.search(pattern, f"{path} {problem}"):
                    problem = plainer
            where = f"{cases}, line {_line_of(node, path) or place}" if is_file else f"Case {place}"
            field = f", field {path}" if path else ""
            raise SetupError(f"{where}{field}: {problem.rstrip('.')}.") from None
        name = stem = case.name or case.title
        while name in found:
            names[stem] += 1
            name = f"{stem} ({names[stem] + 1})"
        found[name] = case.replace(name=name)
    if not found:
        what = cases if is_file else "The list"
        raise SetupError(f'{what} is empty, with no cases: add one, such as {{"goal": "..."}}.')
    return list(found.values())


def unread_columns(cases: Cases) -> list[str]:
    """Name the columns of a spreadsheet that are no field of a case."""
    if not (isinstance(cases, str | os.PathLike) and spreadsheets.is_csv(cases)):
        return []
    return spreadsheets.Sheet(cases, read_text(cases)).unread


def _entries(cases: Cases) -> Iterator[tuple[int, Any, Any]]:
    """Yield each case's line, its value, and its node if it is YAML."""
    if not isinstance(cases, str | os.PathLike):
        yield from ((number, case, None) for number, case in enumerate(cases, 1))
        return
    if Path(cases).suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise SetupError(f'{cases} is a workbook: save its sheet of cases as "CSV UTF-8".')
    text = re.sub(r"\r\n?", "\n", read_text(cases))
    if is_yaml(cases):
        yield from _yaml_entries(cases, text)
    elif spreadsheets.is_csv(cases):
        yield from ((line, case, None) for line, case in spreadsheets.Sheet(cases, text).cases())
    elif Path(cases).suffix.lower() == ".json":
        yield from _json_entries(cases, text)
    else:
        yield from _json_lines_entries(cases, text)


def _json_lines_entries(file: File, text: str) -> Iterator[tuple[int, Any, None]]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield number, _decoder().decode(line.strip()), None
        except (ValueError, RecursionError) as error:
            problem = f"not valid JSON ({getattr(error, 'msg', error)})"
            raise SetupError(f"{file}, line {number}: {problem}; write one case a line.") from None


def _json_entries(file: File, text: str) -> Iterator[tuple[int, Any, None]]:
    """Read a list of cases, or cases that follow one another, as `export` adds them."""
    line, counted = 1, 0
    try:
        for start in _case_offsets(text):
            line += text.count("\n", counted, start)
            counted = start
            yield line, _decoder().raw_decode(text, start)[0], None
    except (ValueError, RecursionError) as error:
        problem = f"not valid JSON ({getattr(error, 'msg', error)})"
        raise SetupError(f"{file}, line {getattr(error, 'lineno', line)}: {problem}.") from None


def _case_offsets(text: str) -> Iterator[int]:
    """Find where each case starts, so that an error can name its line."""
    decoder = json.JSONDecoder()
    position = _skip_space(text, 0)
    while position < len(text):
        value, end = decoder.raw_decode(text, position)
        if isinstance(value, list):
            for _ in value:
                start = _skip_space(text, position + 1)  # past the bracket or the comma
                yield start
                position = _skip_space(text, decoder.raw_decode(text, start)[1])
        else:
            yield position
        position = _skip_space(text, end)


def _skip_space(text: str, position: int) -> int:
    found = _NOT_SPACE.search(text, position)
    return found.start() if found else len(text)


def _decoder() -> json.JSONDecoder:
    return json.JSONDecoder(object_pairs_hook=_refuse_duplicate_keys, parse_float=_Decimal)


def _refuse_duplicate_keys(pairs: list[tuple[str, Any]]) -> Json:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"{Counter(key for key, _ in pairs).most_common(1)[0][0]} is given twice")
    return found


class _Decimal(float):
    """A number that keeps its digits: an answer that must contain 149.50 may not say 149.59."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


class _Loader(yaml.SafeLoader):
    """A YAML loader to which, as in JSON, 2027-01-02, 12:30, 007 and no are text."""

    yaml_implicit_resolvers: Any = {}


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"-?(0|[1-9]\d*)",
    "float": r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:float", lambda _, node: _Decimal(node.value))


def _yaml_entries(file: File, text: str) -> Iterator[tuple[int, Any, Any]]:
    line = 1
    try:
        loader = _Loader(text)
        while loader.check_node():
            root: Any = loader.get_node()
            for node in root.value if isinstance(root, yaml.SequenceNode) else [root]:
                line = node.start_mark.line + 1
                _check_shape(node)
                if (value := loader.construct_object(node, deep=True)) is not None:
                    yield line, value, node
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        line = mark.line + 1 if (mark := getattr(error, "problem_mark", None)) else line
        problem = one_line(getattr(error, "problem", None) or str(error), 200)
        raise SetupError(f"{file}, line {line}: not a YAML list of cases ({problem}).") from None


def _check_shape(root: yaml.Node) -> None:
    found: list[Any] = [root]
    for each in found:  # it grows as we go
        if isinstance(each, yaml.MappingNode):  # a forgotten "- " would merge two cases
            _refuse_duplicate_keys([(str(key.value), None) for key, _ in each.value])
        if not isinstance(each, yaml.ScalarNode):
            found += each if isinstance(each, tuple) else each.value
        if len(found) > MAX_VALUES:
            raise ValueError(f"a case has more than {MAX_VALUES:,} values")


def _line_of(node: Any, path: str) -> int | None:
    """Find the line of a field such as calls[0].name, or of the nearest thing that holds it."""
    marked = node
    for step in re.findall(r"[^.\[\]]+", path):
        if isinstance(node, yaml.MappingNode):
            pairs = (pair for pair in node.value if str(pair[0].value).lower() == step.lower())
            marked, node = next(pairs, (marked, node))
        elif isinstance(node, yaml.SequenceNode) and step.isdigit():
            marked = node = node.value[int(step)]
    return marked.start_mark.line + 1 if marked else None


def _case(given: Any, tools: Collection[str]) -> Case | RecallCase:
    if not isinstance(given, dict):
        raise ValueError('a case must be an object, such as {"goal": "..."}')
    keys = {str(key).lower() for key in given}
    kind = RecallCase if keys & {"query", "expected"} and "goal" not in keys else Case
    case = msgspec.json.decode(json.dumps(_tidied(given, kind, ""), default=str), type=kind)
    if isinstance(case, RecallCase):
        if stray := [fact for fact in case.expected if fact not in case.facts]:
            raise _field_error("expected", f"{stray[0]!r} is not among the facts; copy it exactly")
        return case
    assert isinstance(case, Case)
    try:
        read_history(case.history)
    except SetupError as error:
        raise _field_error("history", str(error)) from None
    _check_turns(case)
    _check_calls(case, "", tools)
    for number, turn in enumerate(case.turns):
        _check_calls(turn, f"turns[{number}].", tools)
    return case


def _tidied(given: Any, kind: Any, path: str) -> Any:
    """Write out the short forms of a case, or of a part of one."""
    if isinstance(given, str) and kind in (Turn, SentMessage):
        return {"goal" if kind is Turn else "text": given}
    if not isinstance(given, dict):
        return given  # msgspec says what is wrong with it
    fields = _fields(given, kind, path)
    for key in fields.keys() & _LISTS:  # one item needs no list around it
        fields[key] = fields[key] if isinstance(fields[key], list | tuple) else [fields[key]]
    for key in fields.keys() & {"answer_contains", "answers", "turns"}:
        fields[key] = [str(t) if type(t) in (int, float, _Decimal) else t for t in fields[key]]
    for key, inner in (("calls", ListedCall), ("turns", Turn), ("sends", SentMessage)):
        if key in fields:
            items = enumerate(fields[key])
            fields[key] = [_tidied(item, inner, f"{path}{key}[{n}].") for n, item in items]
    return fields


def _check_turns(case: Case) -> None:
    if not (case.goal or case.turns or case.simulated_user):
        raise ValueError("it has no goal; give a goal, or turns, or a simulated_user")
    if case.turns and (case.goal or case.simulated_user):
        raise _field_error("turns", "give turns, or else a goal or a simulated_user")
    if case.sends and (case.turns or case.simulated_user):
        raise _field_error("sends", "give them in the turn in which they arrive")
    if case.turns and case.turns[-1].outcome and case.outcome not in (None, case.turns[-1].outcome):
        raise _field_error("outcome", "the last turn has another; give it once")
    for number, turn in enumerate(case.turns):
        if bool(turn.goal) == turn.resume or (turn.resume and not number):
            problem = "give a goal; or, after a turn that waits, resume: true and no goal"
            raise _field_error(f"turns[{number}]", problem)


def _check_calls(checks: Checks, path: str, tools: Collection[str]) -> None:
    for number, name in enumerate(checks.never_calls):
        _check_spelling(f"{path}never_calls[{number}]", name, tools)
    for number, call in enumerate(checks.calls):
        _check_spelling(f"{path}calls[{number}].name", call.name, tools)
        if call.endings > 1:
            raise _field_error(f"{path}calls[{number}]", f"give only one of {', '.join(ENDINGS)}")
        if call.denied_by and call.denied is None:
            raise _field_error(f"{path}calls[{number}]", "denied_by needs denied, with the reason")


def _check_spelling(path: str, name: str, tools: Collection[str]) -> None:
    """Refuse a near miss. A name that is like no tool's may be one that a model makes up."""
    if name in tools:
        return
    bare = {_letters_of(tool): tool for tool in tools}
    if near := difflib.get_close_matches(_letters_of(name), bare, 1, 0.9):
        raise _field_error(path, f"there is no tool {name!r}; write {bare[near[0]]!r}")


def _letters_of(name: str) -> str:
    return re.sub(r"[\W_]", "", plain(name))


def _fields(given: Json, kind: Any, path: str) -> Json:
    known, fields = kind.__struct_fields__, {}
    for key, value in given.items():
        if (name := str(key).strip().lower()) not in known:
            near = difflib.get_close_matches(name, known, 1, 0.7) or known
            raise _field_error(f"{path}{key}", f"there is no such field; write {' or '.join(near)}")
        if name in ("outcome", "reason") and isinstance(value, str):
            value = value.strip().lower()
        if value is not None or name in ("result", "delivered"):
            fields[name] = value
    return fields


def _field_error(path: str, problem: str) -> ValueError:
    return ValueError(f"{problem} - at `$.{path}`")  # as msgspec words it
