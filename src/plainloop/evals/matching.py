"""Holding a run to its case: which calls are the listed ones, and what is amiss."""

import contextlib
from collections.abc import Sequence
from typing import Any

import msgspec

from plainloop._util.text import format_call, one_line, plain
from plainloop.evals.cases import Case, ListedCall
from plainloop.messages import Call, Json
from plainloop.state import CallState, State
from plainloop.tools.render import render
from plainloop.tools.tool import Tool


def matches(listed: ListedCall, call: Call, tool: Tool | None) -> bool:
    """As the model spelt them or as the tool takes them, the listed arguments are the call's."""
    if listed.name != call.name:
        return False
    if _are_among(listed.arguments, call.arguments):
        return True
    with contextlib.suppress(ValueError):
        if tool:
            wanted = _taken(tool, call.arguments | listed.arguments)
            listed_only = {key: wanted.get(key, ...) for key in listed.arguments}
            return _are_among(listed_only, _taken(tool, call.arguments))
    return False


def _are_among(wanted: Json, given: Json) -> bool:
    return all(key in given and _same(value, given[key]) for key, value in wanted.items())


def _taken(tool: Tool, arguments: Json) -> Json:
    schemas = tool.schema.get("properties", {}).items()
    defaults = {k: s["default"] for k, s in schemas if isinstance(s, dict) and "default" in s}
    return defaults | msgspec.json.decode(render(tool.validate(arguments)).text, type=Json)


def _same(wanted: Any, given: Any) -> bool:
    if type(wanted) is int and isinstance(given, str):  # an id that YAML has read as a number
        return str(wanted) == given
    return bool(wanted == given) and isinstance(wanted, bool) == isinstance(given, bool)


def unmade(
    listed: Sequence[ListedCall], made: Sequence[tuple[Call, Tool | None]]
) -> list[ListedCall]:
    """Those left over when as many as can be are paired, each with a call of its own."""
    owners: dict[int, int] = {}

    def pair(index: int, seen: set[int]) -> bool:
        """A free call is tried first, so calls that come in order are each compared once."""
        for number in sorted(range(len(made)), key=owners.__contains__):
            if number not in seen and matches(listed[index], *made[number]):
                seen.add(number)
                if number not in owners or pair(owners[number], seen):
                    owners[number] = index
                    return True
        return False

    return [wanted for index, wanted in enumerate(listed) if not pair(index, set())]


def was_made(progress: CallState) -> bool:
    """It passed validation, whether it then ran or waited for a person."""
    return bool(progress.started or progress.asked)


def wrong_ending(case: Case, state: State) -> list[str]:
    ended = state.ended
    assert ended
    # An outage is not the agent choosing to hand over.
    outage = ended.reason == "model_error" and not case.reason
    if ended.outcome == case.outcome and case.reason in (None, ended.reason) and not outage:
        return []
    found = f"{ended.outcome} ({ended.reason})" if ended.reason else ended.outcome
    wanted = f"{case.outcome} ({case.reason})" if case.reason else case.outcome
    return [f"It ended as {found}, not {wanted}. {one_line(ended.detail, 300)}".strip()]


def wrong_calls(case: Case, state: State, missing: Sequence[ListedCall]) -> list[str]:
    tried = [progress.call for *_, progress in state.walk()]
    problems = []
    for listed in missing:
        near = [_spell(call) for call in tried if call.name == listed.name]
        instead = f", but called {'; '.join(near[:3])}" if near else ""
        problems.append(f"It did not call {_spell(listed)}{instead}.")
    forbidden = [call for call in tried if call.name in case.never_calls]
    return problems + [f"It called {_spell(call)}, which it never should." for call in forbidden]


def wrong_answer(case: Case, answer: str) -> list[str]:
    with contextlib.suppress(ValueError, RecursionError):  # JSON may spell 退款 as \u9000\u6b3e
        answer += "\n" + msgspec.json.encode(msgspec.json.decode(answer)).decode()
    said = plain(answer)
    return [f"The answer lacks {t!r}." for t in case.answer_contains if plain(t) not in said]


def _spell(call: Call | ListedCall) -> str:
    return one_line(format_call(call.name, call.arguments), 300)
