"""What a run came to. All of it is read from the journal, never from the model's own account."""

import re
from functools import cached_property
from typing import Any, Generic, Literal

import msgspec
from typing_extensions import TypeVar

from plainloop.errors import Reason, SetupError
from plainloop.events import Ended, Outcome
from plainloop.items import pending_items
from plainloop.messages import Json, Message, Usage, Value, as_openai
from plainloop.prompt import UNTRUSTED_HEADING
from plainloop.protocols import Pending
from plainloop.runs.config import Definition
from plainloop.runs.summary import summarize
from plainloop.state import CallState, State
from plainloop.tools.render import render
from plainloop.tools.schema import Output

Output_co = TypeVar("Output_co", covariant=True, default=Any)

_CHINESE = "[\u4e00-\u9fff]"  # slow to compile, and most runs never need it
_NOTICES = {
    "running": ("We are still working on this.", "正在处理，请稍候。"),
    "pending": ("This is waiting for a person to confirm it.", "此事需要人工确认，请稍候。"),
    "confirm": ("This is waiting for you to confirm it.", "此事需要您确认。"),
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


class Result(Generic[Output_co]):
    """`str(result)` is safe to show a customer. `summary` is for staff."""

    def __init__(
        self, state: State, output: Output | None = None, pending: list[Pending] | None = None
    ) -> None:
        self._state = state
        self._output = output
        ended, spent = state.ended, state.total()
        self.id: str = state.id
        self.agent: str = (state.conversation.handoffs or [state.started.agent])[-1]
        self.outcome: Outcome | Literal["running"] = ended.outcome if ended else "running"
        self.reason: Reason | None = ended.reason if ended else None
        self.steps: int = spent.steps
        self.usage: Usage = spent.usage
        self.cost_cents: float | None = None if spent.unpriced else spent.cents
        self.estimated: bool = spent.estimated  # some usage and cost was not reported
        self.seconds: float = state.seconds
        if pending is not None:
            self.pending = pending

    @cached_property
    def answer(self) -> Output_co:
        """Give the answer as the agent's `output` type. It is None unless the run is done."""
        answer: Output_co = self._parsed_answer()
        return answer

    def _parsed_answer(self) -> Any:
        if self.outcome != "done":
            return None
        if not self._output:
            return self._state.answer
        try:
            return self._output.parse(self._state.answer)
        except ValueError as error:
            raise SetupError(
                f"The answer of run {self.id} does not fit today's output type ({error}): read "
                "its text with str(result), or give the new fields defaults."
            ) from None

    @cached_property
    def actions(self) -> list[Action]:
        return [_action(call) for *_, call in self._state.walk() if call.ran]

    @cached_property
    def pending(self) -> list[Pending]:
        return pending_items(self._state)

    @cached_property
    def summary(self) -> str:
        return summarize(self._state)

    @cached_property
    def messages(self) -> list[Json]:
        """Give the conversation in OpenAI's format, fit to pass back as `history`."""
        state = self._state
        given = [message for message in state.started.history if message.role == "system"]
        warning = Message("system", UNTRUSTED_HEADING, "history")
        if state.conversation.untrusted and warning not in given:
            given.append(warning)
        return list(map(as_openai, [*given, *closed_messages(state)]))

    def to_dict(self) -> Json:
        """Give the fields as plain JSON values."""
        names = "id agent outcome reason summary actions pending steps cost_cents estimated seconds"
        fields: Json = msgspec.to_builtins({name: getattr(self, name) for name in names.split()})
        usage = msgspec.structs.asdict(self.usage)
        return fields | {"answer": self.answer_as_json(), "usage": usage}

    def answer_as_json(self) -> Any:
        """Give the answer as a plain JSON value."""
        text, is_json, _ = render(self._answer_or_text())
        return msgspec.json.decode(text) if is_json else text

    def as_event(self, ended: Ended | None = None) -> Ended:
        """Return the event that ended the run, carrying this result."""
        # A run that is scheduled for later has no end yet.
        event = (ended or self._state.ended or Ended("pending", run_id=self.id)).replace()
        event.__dict__["result"] = self
        return event

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Result):
            return False
        # An item is the same whatever has been said about it since.
        mine, theirs = ({**each.to_dict(), "pending": each.pending} for each in (self, other))
        return mine == theirs

    def __str__(self) -> str:
        return said_to_user(self._state)

    def __repr__(self) -> str:
        shown = {
            "answer": self._answer_or_text(),
            "reason": self.reason,
            "pending": list(map(str, self.pending)),
        }
        more = "".join(f", {name}={value!r}" for name, value in shown.items() if value)
        return f"Result(id={self.id!r}, outcome={self.outcome!r}{more})"

    def _answer_or_text(self) -> Any:
        try:
            return self.answer
        except SetupError:
            return self._state.answer


def result_of(agent: Definition, state: State, pending: list[Pending] | None = None) -> Result:
    """Make a run's result, with the output type of the agent that answered."""
    answering = agent if state.started.agent == agent.name else None
    handoffs = state.conversation.handoffs
    if answering and agent.name in handoffs:
        for name in handoffs[handoffs.index(agent.name) + 1 :]:
            answering = answering.members.get(name) if answering else None
    return Result(state, answering.output if answering else None, pending)


def said_to_user(state: State) -> str:
    """Return the answer, or the open questions, or a notice in the user's language."""
    notice: str = state.ended.outcome if state.ended else "running"
    if notice == "done":
        return state.answer
    if notice == "pending":
        items = [call.waiting for *_, call in state.walk(open_only=True) if call.waiting]
        if questions := [item.why for item in items if item.kind == "question"]:
            return "\n".join(questions)
        if any(item.approver == "user" and item.kind == "approval" for item in items):
            notice = "confirm"
        elif all(item.kind in ("event", "timer") for item in items):
            notice = "running"
    english, chinese = _NOTICES[notice]
    return chinese if state.goal and re.search(_CHINESE, state.goal.text) else english


def is_notice(text: str) -> bool:
    return any(text in versions for versions in _NOTICES.values())


def closed_messages(state: State) -> list[Message]:
    """List the conversation's messages, with a result for each call that has none yet."""
    conversation = state.conversation
    if not state.is_in_turn:
        return conversation.messages
    results = [call.as_message() for call in state.turn_calls if call.in_prompt]
    return [*conversation.messages, *results, *conversation.held_back]


def _action(call: CallState) -> Action:
    assert call.finished
    return Action(call.call.name, call.call.copy().arguments, call.finished.value, call.finished.ok)
