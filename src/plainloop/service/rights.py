"""Who may see and do what. Every door asks here, and has no rule of its own."""

import hmac
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from plainloop._util.text import short_hash
from plainloop.budget import Limits, with_limits
from plainloop.errors import SetupError
from plainloop.events import Asked, Decided
from plainloop.protocols import Filters, PendingFilters, RunRecord
from plainloop.runs.config import Definition
from plainloop.runs.decisions import new_decisions
from plainloop.runs.start import SubmitOptions
from plainloop.service.errors import Forbidden
from plainloop.state import State
from plainloop.tools.context import check_key
from plainloop.writes import store_secret

MAX_NAME_CHARACTERS = 200

AnyFilters = TypeVar("AnyFilters", Filters, PendingFilters)


class Caller(NamedTuple):
    """Who is asking. There are three kinds.

    Staff see and decide everything, and their name is recorded with each decision.
    A customer has a name, which is the `user` of their runs.
    An application that only chats has no name. It is trusted to say who its user is.
    """

    name: str | None = None
    staff: bool = False

    @property
    def is_customer(self) -> bool:
        return bool(self.name) and not self.staff


def require_staff(caller: Caller) -> None:
    if not caller.staff:
        raise Forbidden("This is for staff: sign in as staff, or use the staff token.")


def belongs_to(agent: Definition, run: RunRecord) -> bool:
    """Tell whether a run is this app's. Another may share the store and the default name."""
    return run.agent == agent.name and run.origin in ("", agent.origin)


class Rights:
    """The rules for one agent. `secret` signs the ids that a caller with no name is given."""

    def __init__(self, agent: Definition, secret: str | None) -> None:
        self._agent = agent
        self._secret = secret

    # Seeing runs.

    async def prepare_for(self, caller: Caller) -> None:
        """Take the store's secret if this caller needs one, so that its ids outlast a restart."""
        if not (self._secret or caller.staff or caller.name):
            self._secret = await store_secret(self._agent.journal)

    def id_for(self, caller: Caller, run_id: str) -> str:
        """Give a run's id as this caller knows it. For one with no name, it proves ownership."""
        if caller.staff or caller.name:
            return run_id
        assert self._secret
        signature = hmac.new(self._secret.encode(), f"run {run_id}".encode(), "sha256").hexdigest()
        return f"{run_id}.{signature[:32]}"

    def may_see(self, caller: Caller, given_id: str, run: RunRecord) -> bool:
        if caller.staff:
            return True
        # A sub-agent's words were not meant for the customer, and another app has other users.
        if run.parent or not belongs_to(self._agent, run):
            return False
        if caller.name:
            return caller.name == run.user
        expected = self.id_for(caller, run.id)
        return hmac.compare_digest(given_id.encode(errors="replace"), expected.encode())

    def run_filters(self, caller: Caller, asked: Filters) -> Filters:
        """Narrow a list of runs to those that the caller may see."""
        if caller.staff:
            return asked
        _refuse_any(asked, "parent", "reason", "metadata", "key_hash", "conversation", "id")
        return self._narrowed(caller, asked)

    def item_filters(self, caller: Caller, asked: PendingFilters) -> PendingFilters:
        """Narrow a list of open items to those that are put to the caller."""
        if caller.staff:
            return asked
        _refuse_any(asked, "metadata", "conversation")
        if asked.get("approver") == "staff":
            require_staff(caller)
        return self._narrowed(caller, asked | {"approver": "user"})

    def _narrowed(self, caller: Caller, filters: AnyFilters) -> AnyFilters:
        if not caller.name:
            raise Forbidden("Only staff and signed-in users may list: ask for a run by its id.")
        narrowed = filters.copy()
        narrowed["user"] = caller.name
        narrowed["agent"] = self._agent.name
        narrowed["origin"] = self._agent.origin
        return narrowed

    # Starting them.

    def start_options(self, caller: Caller, asked: SubmitOptions) -> SubmitOptions:
        """Check a request for a run, and confine its user, thread and key to the caller."""
        options = asked.copy()
        if not caller.staff:
            self._check_limits(asked)
        if caller.is_customer:
            # Tools may trust metadata, and scheduled runs do not count towards max_runs.
            _refuse_any(asked, "metadata", "at")
            _check_history(asked)
            options["user"] = caller.name
        elif not caller.staff and asked.get("thread") is not None:
            options["thread"] = f"chat:{asked['thread']}"  # apart from everyone else's threads
        for name in (options.get("user"), options.get("thread")):
            if len(name or "") > MAX_NAME_CHARACTERS:
                raise SetupError(
                    f"Name the user and the thread in at most {MAX_NAME_CHARACTERS} characters."
                )
        if (key := asked.get("key")) is not None:
            options["key"] = short_hash(repr((*caller, check_key(key))))
        return options

    def _check_limits(self, asked: SubmitOptions) -> None:
        own = self._agent.budget
        limits: Any = {name: asked.get(name) for name in Limits.__annotations__}
        budget = with_limits(own, limits)
        for name in limits:
            if getattr(budget, name) > getattr(own, name):
                raise Forbidden(f"Only staff may raise {name}: leave it out.")


def check_decisions(caller: Caller, top: State, decisions: list[Decided]) -> None:
    """Refuse, unless the caller is staff or each item was put to the run's own user."""
    if not caller.staff:
        check_answers(top, decisions)


def check_answers(top: State, decisions: list[Decided]) -> None:
    """Refuse what the run's user may not decide.

    A conversation's door speaks for that user whatever its token, so this holds for staff too.
    """
    for decision in decisions:
        if not _was_put_to_user(top, decision.id):
            raise Forbidden(
                f"The call {decision.id!r} is not yours to decide: only staff may decide "
                "anything but your own confirmations and questions."
            )
        if decision.arguments is not None:
            raise Forbidden("Only staff may correct a call: deny it, and say what you want.")
    # A decision would restart it, and whether it should go on is for staff to say.
    if top.ended and top.ended.outcome == "escalated" and new_decisions(top, decisions):
        raise Forbidden("This run has stopped for staff to look at: wait for them to resume it.")


def _was_put_to_user(top: State, item_id: str) -> bool:
    """Look at closed items too, so that a repeat or a late decision gets its proper answer."""
    states = {top, *(call.child for *_, call in top.walk() if call.child)}
    return any(
        isinstance(event, Asked) and event.pending_id == item_id and event.approver == "user"
        for state in states
        for event in state.events
    )


def _check_history(asked: SubmitOptions) -> None:
    for message in asked.get("history") or ():
        if message.get("role") not in ("user", "assistant"):
            raise Forbidden("Send only the user's and the assistant's messages.")


def _refuse_any(asked: Mapping[str, object], *names: str) -> None:
    for name in names:
        if asked.get(name):
            raise Forbidden(f"Only staff may give {name}: leave it out.")
