"""What a case says: what the user does, what the world answers, and what is checked."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, field

from plainloop.errors import Reason
from plainloop.events import Approver, Outcome
from plainloop.messages import Json, Value

MAX_TURNS = 200
ENDINGS = ("result", "error", "denied", "delivered", "waits_for")

Text = Annotated[str, Meta(pattern=r"\S")]


class ListedCall(Value, frozen=True):
    """A call that must be made. It may say how it ends, with one of `ENDINGS`."""

    name: Text
    arguments: Json = field(default_factory=dict)  # the call may have others besides
    result: Any = UNSET
    error: Text | None = None
    denied: str | None = None  # a person's reason, if the call needs approval
    delivered: Any = UNSET  # what its Wait is given
    waits_for: Literal["user", "staff", "event"] | None = None  # it is left waiting
    denied_by: Approver | None = None  # the default is whoever is asked first
    corrected: Json | None = None  # the arguments with which it is approved

    @property
    def endings(self) -> int:
        texts = (self.error, self.denied, self.waits_for)
        values = (self.result, self.delivered)
        return sum(each is not None for each in texts) + sum(each is not UNSET for each in values)


class SentMessage(Value, frozen=True):
    """A message from `send`, which arrives while the model writes this reply of the turn."""

    text: Text
    step: Annotated[int, Meta(ge=1)] = 1
    after_calls: bool = False  # it arrives too late to stop the calls of that reply


class Checks(Value, frozen=True, kw_only=True):
    """What one turn, or a whole case, scripts and checks."""

    calls: tuple[ListedCall, ...] = ()
    never_calls: tuple[Text, ...] = ()
    outcome: Outcome | None = None  # the default is "done", unless the case leaves it waiting
    reason: Reason | None = None
    answer_contains: tuple[Text, ...] = ()
    rubric: Text | None = None
    answers: tuple[Text, ...] = ()  # to the agent's questions, in order
    sends: tuple[SentMessage, ...] = ()


class Turn(Checks, frozen=True):
    goal: Text | None = None
    resume: bool = False  # in place of a goal: what earlier turns left waiting is decided


class Case(Checks, frozen=True):
    goal: Text | None = None
    name: str = ""
    turns: Annotated[tuple[Turn, ...], Meta(max_length=MAX_TURNS)] = ()
    simulated_user: Text | None = None  # instructions for the model that plays the user
    max_turns: Annotated[int, Meta(ge=1, le=MAX_TURNS)] = 10  # of a simulated user
    user: Text | None = None
    history: tuple[Json, ...] = ()
    metadata: Json | None = None
    facts: tuple[Text, ...] = ()  # all that the memory holds
    state: Any = None  # for the functions of a StateCheck

    @property
    def first_goal(self) -> str | None:
        return self.turns[0].goal if self.turns else self.goal

    @property
    def title(self) -> str:
        return self.first_goal or self.simulated_user or ""


class RecallCase(Value, frozen=True):
    query: Text
    facts: Annotated[tuple[Text, ...], Meta(min_length=1)]
    expected: Annotated[tuple[Text, ...], Meta(min_length=1)]
    name: str = ""
    k: Annotated[int, Meta(ge=1)] = 3

    @property
    def title(self) -> str:
        return self.query
