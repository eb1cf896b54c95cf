"""What a case says, and how to make one from a recorded run."""

from typing import Annotated, Any

from msgspec import UNSET, Meta, field

from plainloop.errors import Reason, SetupError
from plainloop.events import Chosen, Outcome, Replied
from plainloop.messages import Json, Value, as_openai
from plainloop.state import CallState, State

Text = Annotated[str, Meta(pattern=r"\S")]


class ListedCall(Value, frozen=True):
    """A call that must be made. It may say how it ends, with one of the last three fields."""

    name: Text
    arguments: Json = field(default_factory=dict)  # the call may have others besides
    result: Any = UNSET
    error: Text | None = None
    denied: str | None = None  # a person's reason, if the call needs approval

    @property
    def endings(self) -> int:
        return (self.result is not UNSET) + (self.error is not None) + (self.denied is not None)


class Case(Value, frozen=True):
    goal: Text
    name: str = ""
    calls: tuple[ListedCall, ...] = ()
    never_calls: tuple[Text, ...] = ()
    outcome: Outcome = "done"
    reason: Reason | None = None
    answer_contains: tuple[Text, ...] = ()
    rubric: Text | None = None
    user: Text | None = None
    history: tuple[Json, ...] = ()
    facts: tuple[Text, ...] = ()  # all that the memory holds


class RecallCase(Value, frozen=True):
    query: Text
    facts: Annotated[tuple[Text, ...], Meta(min_length=1)]
    expected: Annotated[tuple[Text, ...], Meta(min_length=1)]
    name: str = ""
    k: Annotated[int, Meta(ge=1)] = 3

    @property
    def goal(self) -> str:
        return self.query


def case_from(state: State) -> Json:
    """A case that expects what a run did, and gives each call the result that it had."""
    started, ended, goal = state.started, state.ended, state.goal
    if not (goal and ended):
        raise SetupError(f"Run {state.id} has no goal or no end yet: choose a run that has ended.")
    if goal.media:
        raise SetupError(f"Run {state.id} has attachments, which a case cannot hold: replay it.")
    entries = state.conversation.entries
    earlier = [e.message for e in entries if e.turn < started.turn and e.message.source != "memory"]
    recalled = [e.message.text for e in entries if e.message.source == "memory"]
    calls = [_listed(run, progress) for _, run, progress in state.walk()]
    # A cancellation, a crash or an outage is nothing that a model could do again.
    chance = ended.reason in ("cancelled", "crashing", "superseded", "time", "model_error")
    case = {
        "goal": goal.text,
        "user": started.user,
        "history": list(map(as_openai, [*earlier, *started.history])),
        "facts": [line.removeprefix("- ") for text in recalled for line in text.splitlines()[1:]],
        "calls": list(filter(None, calls)),
    }
    case |= {} if chance else {"outcome": ended.outcome, "reason": ended.reason}
    return {key: value for key, value in case.items() if value}


def _listed(state: State, progress: CallState) -> Json | None:
    call, finished, decided = progress.call, progress.finished, progress.decided
    if progress.corrected:  # the model is held to what it said itself
        said = (each for e in state.events if isinstance(e, Replied | Chosen) for each in e.calls)
        call = next((each for each in said if each.id == call.id), call)
    listed: Json = {"name": progress.call.name, "arguments": call.arguments}
    if finished and progress.ran:
        return listed | ({"result": finished.value} if finished.ok else {"error": finished.text})
    if decided and decided.verdict == "denied" and not progress.started:
        return listed | {"denied": decided.text}
    return listed if progress.asked else None
