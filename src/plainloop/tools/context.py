"""What a tool may be told about its run, and what a tool or its approval rule may ask of it."""

import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, Generic, get_args

import msgspec
from typing_extensions import TypeVar

from plainloop._util.text import encodable
from plainloop.errors import SetupError
from plainloop.events import Approver
from plainloop.messages import Json

MAX_KEY_LENGTH = 1000

Deps = TypeVar("Deps", default=Any)
Deps_co = TypeVar("Deps_co", covariant=True, default=Any)


class Answer(msgspec.Struct, frozen=True):
    """What the user said to a `Question` that has a continuation."""

    value: Any
    continuation: str


class Context(msgspec.Struct, Generic[Deps_co], frozen=True):
    """What a tool, a guard or an approval rule may know about the run. The model never sees it."""

    run_id: str
    user: str | None = None
    deps: Deps_co = None  # type: ignore[assignment]
    idempotency_key: str | None = None  # in a tool: the same whenever its call is made again
    metadata: Json = {}
    served: bool = False  # the run is for a client of a server
    on_progress: Callable[[str, float | None, float | None], None] | None = None
    answer: Answer | None = None  # in a tool that is called again after its own question

    def progress(
        self, text: str = "", done: float | None = None, total: float | None = None
    ) -> None:
        """Tell whoever streams the run how far this call has got. Any thread may call it."""
        if self.on_progress:
            self.on_progress(text, done, total)

    def __repr__(self) -> str:  # without deps, which hold connections and secrets
        return f"Context(run_id={self.run_id!r}, user={self.user!r})"


NO_RUN: Context = Context("")  # for a tool that is listed or called outside any run


class Approval:
    """Who must agree to a call, in order: "user", "staff" or both. With neither, it is staff."""

    def __init__(self, *approvers: Approver, why: str = "") -> None:
        if not all(approver in get_args(Approver) for approver in approvers):
            raise SetupError(f'An Approval takes "user", "staff" or both, not {approvers!r}.')
        self.approvers: tuple[Approver, ...] = tuple(dict.fromkeys(approvers)) or ("staff",)
        self.why = encodable(str(why))

    def __repr__(self) -> str:
        return f"Approval({', '.join(map(repr, self.approvers))}, why={self.why!r})"


class Wait:
    """Return this from a tool to pause the run, with no process held and no budget spent.

    Args:
        key: The run goes on when `Agent.deliver` is given this key. Without one, it only sleeps.
        timeout: How long to wait, as a timedelta or in seconds.
        until: When to stop waiting, as a datetime with a time zone.
        for_user: The run's own user gives the result, through their client. It is untrusted.
    """

    def __init__(
        self,
        key: str | None = None,
        *,
        timeout: timedelta | float | None = None,
        until: datetime | None = None,
        for_user: bool = False,
    ) -> None:
        if key is None and timeout is None and until is None and not for_user:
            raise SetupError("A Wait needs a key, or until= or timeout= for a sleep.")
        if for_user and key is not None:
            raise SetupError("A Wait for the user is answered by its id: leave the key out.")
        self.for_user = for_user
        self.key = key if key is None else check_key(key)
        deadlines = [] if until is None else [timestamp_of("until", until)]
        if timeout is not None:
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
            if not (isinstance(seconds, int | float) and 0 <= seconds < 1e11):
                raise SetupError(f"timeout must be a timedelta of zero or more, not {timeout!r}.")
            deadlines.append(time.time() + seconds)
        self.due = min(deadlines, default=None)


class Question(msgspec.Struct, frozen=True):
    """Return this from a tool to pause the run until the user answers.

    The answer is the call's result. With a `continuation`, which the journal keeps, the tool is
    called again instead, and finds both in `Context.answer`.
    """

    text: str
    continuation: str = ""


def check_key(key: object) -> str:
    if not (isinstance(key, str) and 0 < len(key) <= MAX_KEY_LENGTH and key.isprintable()):
        raise SetupError(f"A key must be a printable string of 1 to {MAX_KEY_LENGTH:,} characters.")
    return key


def timestamp_of(name: str, moment: object) -> float:
    """Convert a datetime. One with no time zone is refused, since workers' zones may differ."""
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise SetupError(
            f"{name} must be a datetime with a time zone, such as datetime.now(UTC), "
            f"not {moment!r}."
        )
    return moment.timestamp()
