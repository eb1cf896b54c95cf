"""One call to a server, through as many questions to the user as the server has.

Between two answers, all that the call needs is in a `Continuation`, which the journal keeps. The
first request is never sent again: a call either goes on from where it asked, or fails.
"""

import asyncio
from typing import Any

import msgspec
from mcp import types

from plainloop._util.redaction import redact
from plainloop.errors import ToolError, Transient
from plainloop.mcp.connection import on_mcp_loop
from plainloop.mcp.forms import Form
from plainloop.mcp.live import LiveCall, answer_call, form_of
from plainloop.mcp.results import ServerError, read_result
from plainloop.mcp.session import Send, Session
from plainloop.tools.context import Context, Question

MAX_ROUNDS = 20  # of one call
MAX_CONTINUATION_BYTES = 1_000_000


class Continuation(msgspec.Struct, omit_defaults=True):
    forms: dict[str, Form] = {}
    request_state: str | None = None  # the server's own, from protocol 2026-07-28 on
    live_call: str = ""  # before that: the id of the call, which this process holds open
    rounds: int = 0

    @property
    def open_form(self) -> Form | None:
        return next((form for form in self.forms.values() if not form.action), None)

    def responses(self) -> dict[str, Any]:
        return {key: _response(form) for key, form in self.forms.items()}


async def make_call(session: Session, send: Send, context: Context, *, read_only: bool) -> Any:
    """Start a call, or go on with it after an answer. Return its result, or the next question."""
    state = Continuation()
    if context.answer:
        state = msgspec.json.decode(context.answer.continuation, type=Continuation)
        assert state.open_form
        state.open_form.take(context.answer.value)
    while not state.open_form:
        try:
            outcome = await on_mcp_loop(_next_round(session, send, state, context.user))
        except (ToolError, Transient) as error:
            if read_only or not state.rounds:
                raise
            # These two say that nothing happened, which is not known of the earlier rounds.
            raise ServerError(f"It stopped after the server's question. {error}") from None
        if isinstance(outcome, types.CallToolResult):
            return read_result(outcome, read_only=read_only)
        state = outcome
    continuation = redact(msgspec.json.encode(state).decode())
    if len(continuation.encode()) > MAX_CONTINUATION_BYTES:
        raise ServerError(f"The server's question is over {MAX_CONTINUATION_BYTES:,} bytes.")
    return Question(redact(state.open_form.question(session.entry.name)), continuation)


async def _next_round(
    session: Session, send: Send, state: Continuation, user: str | None
) -> types.CallToolResult | Continuation:
    server = f"The MCP server {session.entry.name}"
    call: LiveCall | None
    if state.live_call:
        call = answer_call(state.live_call, state.responses()[""])
    else:
        if state.rounds and not state.forms:  # the server only wants to be asked again
            await asyncio.sleep(min(0.05 * state.rounds, 0.25))
        call = session.start(
            lambda client: send(client, state.responses(), state.request_state), user
        )
    if call is None:
        raise ConnectionAbortedError(
            f"{server} can take an answer only while its call is open, and that has ended: "
            "this is another process, or the answer came too late."
        )
    outcome = await call.outcome()
    if isinstance(outcome, types.CallToolResult):
        return outcome
    if state.rounds >= MAX_ROUNDS:
        call.drop()
        raise ConnectionAbortedError(f"{server} has not finished after {MAX_ROUNDS} rounds.")
    if isinstance(outcome, Form):
        return Continuation({"": outcome}, live_call=call.id, rounds=state.rounds + 1)
    try:
        forms = {key: form_of(each.params) for key, each in (outcome.input_requests or {}).items()}
    except ValueError as error:
        raise ServerError(f"{server} asks for what cannot be given: {error}.") from None
    return Continuation(forms, outcome.request_state, rounds=state.rounds + 1)


def _response(form: Form) -> types.ElicitResult:
    if form.action == "accept":
        return types.ElicitResult(action="accept", content=form.values)
    return types.ElicitResult(action="decline")
