"""What a run came to. All of it is read from the journal, never from the model's own account."""

import re
from functools import cached_property
from typing import Any, Literal

import msgspec

from plainloop._util.text import format_call
from plainloop.errors import Reason
from plainloop.events import Ended, Outcome, Question
from plainloop.messages import Json, Message, Usage, Value, as_openai
from plainloop.prompt import UNTRUSTED_HEADING
from plainloop.runs import summary
from plainloop.state import CallState, State
from plainloop.tools.render import render
from plainloop.tools.schema import Output

_CHINESE = re.compile("[\u4e00-\u9fff]")
_NOTICES = {
    "running": ("We are still working on this.", "正在处理，请稍候。"),
    "pending": ("This is waiting for a person to confirm it.", "此事需要人工确认，请稍候。"),
    "escalated": (
        "Sorry, this could not be completed. A person will need to look at it.",
        "抱歉，此事未能完成，需要转人工处理。",
    ),
}


class Action(Value, frozen=True, omit_defaults=False, repr_omit_defaults=False):
    """A tool call that really ran."""

    name: str
    arguments: Json
    result: Any
    ok: bool


class Pending(Value, frozen=True):
    """A call that waits for a person. `str()` of it is the exact call."""

    id: str
    name: str
    arguments: Json
    kind: Question
    why: str
    run_id: str

    def __str__(self) -> str:
        return format_call(self.name, self.arguments)

    def __hash__(self) -> int:  # so that it can be a key of approve= or deny=
        return hash((self.run_id, self.id))


class Result:
    """`str(result)` is safe to show a customer. `summary` is for staff."""

    def __init__(self, state: State, output: Output | None = None) -> None:
        self._state, self._output = state, output
        ended, spent = state.ended, state.total()
        self.id: str = state.id
        self.outcome: Outcome | Literal["running"] = ended.outcome if ended else "running"
        self.reason: Reason | None = ended.reason if ended else None
        self.steps: int = spent.steps
        self.usage: Usage = spent.usage
        self.cost_cents: float | None = None if spent.unpriced else spent.cents
        self.estimated: bool = spent.estimated  # some usage and cost is a bound, not a report
        self.seconds: float = state.seconds

    @cached_property
    def answer(self) -> Any:
        if self.outcome != "done":
            return None
        try:
            return self._output.parse(self._state.answer) if self._output else self._state.answer
        except ValueError:  # the output type has changed since the run
            return self._state.answer

    @cached_property
    def actions(self) -> list[Action]:
        return [_action(progress) for *_, progress in self._state.walk() if progress.ran]

    @cached_property
    def pending(self) -> list[Pending]:
        found = []
        for prefix, _, progress in self._state.walk(open_only=True):
            if asked := progress.waiting:
                name, arguments = progress.call.name, progress.call.copy().arguments
                question = prefix + asked.id
                found.append(Pending(question, name, arguments, asked.kind, asked.why, self.id))
        return found

    @cached_property
    def summary(self) -> str:
        return summary.write(self._state)

    @cached_property
    def messages(self) -> list[Json]:
        """The conversation in OpenAI's format, fit to pass back as `history`."""
        state = self._state
        given = [message for message in state.started.history if message.role == "system"]
        warning = Message("system", UNTRUSTED_HEADING, "history")
        if state.conversation.untrusted and warning not in given:
            given.append(warning)
        closing = [
            progress.as_message()
            for progress in state.turn_calls
            if state.open_calls and not state.routed
        ]
        return list(map(as_openai, [*given, *state.conversation.messages, *closing]))

    def to_dict(self) -> Json:
        """The fields as plain JSON values."""
        names = "id outcome reason summary actions pending steps cost_cents estimated seconds"
        fields: Json = msgspec.to_builtins({name: getattr(self, name) for name in names.split()})
        text, is_json, _ = render(self.answer)
        answer = msgspec.json.decode(text) if is_json else text
        return fields | {"answer": answer, "usage": msgspec.structs.asdict(self.usage)}

    def as_event(self, ended: Ended | None = None) -> Ended:
        """The event that ended the run, carrying this result."""
        ended = ended or self._state.ended
        assert ended
        event = ended.replace()
        event.__dict__["result"] = self
        return event

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Result) and self.to_dict() == other.to_dict()

    def __str__(self) -> str:
        if self.outcome == "done":
            return self._state.answer
        goal = self._state.goal
        return _NOTICES[self.outcome][bool(goal and _CHINESE.search(goal.text))]

    def __repr__(self) -> str:
        shown = {
            "answer": self.answer,
            "reason": self.reason,
            "pending": list(map(str, self.pending)),
        }
        more = "".join(f", {name}={value!r}" for name, value in shown.items() if value)
        return f"Result(id={self.id!r}, outcome={self.outcome!r}{more})"


def _action(progress: CallState) -> Action:
    call, finished = progress.call.copy(), progress.finished
    assert finished
    return Action(call.name, call.arguments, finished.value, finished.ok)
