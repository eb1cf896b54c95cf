"""Calls that stay open while the user is asked, as servers before protocol 2026-07-28 need.

Such a server's question does not name its call. It is put to a user only if it can belong to no
other call on the connection. All of this runs on the loop that holds the connections.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Coroutine
from typing import Any

from mcp import types

from plainloop.mcp.forms import Form, read_form

KEEP_SECONDS = 3600  # for which a call waits for its answer
MAX_WAITING = 1000
MATCH_SECONDS = 5  # for which a question waits until the other calls have ended
STRAY_SECONDS = 60  # for which a call that was cut off may still be asking

_waiting: dict[str, "LiveCall"] = {}


class LiveCall:
    def __init__(self, work: Coroutine[Any, Any, Any], user: str | None) -> None:
        self.id, self.user = uuid.uuid4().hex, user
        self.task = asyncio.create_task(work)
        self.task.add_done_callback(self._ended)
        self.questions: list[tuple[Form, asyncio.Future[types.ElicitResult]]] = []
        self._changed = asyncio.Event()
        self._shown: asyncio.Future[types.ElicitResult] | None = None
        self._expiry: asyncio.TimerHandle | None = None

    async def outcome(self) -> Any:
        """Wait for the result, or for a Form. After a Form, `answer_call` finds the call again."""
        try:
            while not (self.task.done() or self.questions):
                self._changed.clear()
                await self._changed.wait()
        except asyncio.CancelledError:
            self.task.cancel()
            raise
        if self.task.cancelled():
            raise ConnectionAbortedError("The connection was closed while the server asked.")
        if self.task.done():
            return self.task.result()
        form, self._shown = self.questions[0]
        _waiting[self.id] = self
        self._expiry = asyncio.get_running_loop().call_later(KEEP_SECONDS, self.drop)
        return form

    async def ask(self, form: Form) -> types.ElicitResult:
        response: asyncio.Future[types.ElicitResult] = asyncio.Future()
        question = form, response
        self.questions.append(question)
        self._changed.set()
        try:
            return await response
        finally:  # also if the server gives the question up
            self.questions = [each for each in self.questions if each is not question]

    def answer(self, response: types.ElicitResult) -> None:
        assert self._expiry and self._shown
        self._expiry.cancel()
        self.questions = [each for each in self.questions if each[1] is not self._shown]
        if not self._shown.done():
            self._shown.set_result(response)

    def drop(self) -> None:
        _waiting.pop(self.id, None)
        if self._expiry:
            self._expiry.cancel()
        self.task.cancel()

    def _ended(self, task: "asyncio.Task[Any]") -> None:
        if not task.cancelled():
            task.exception()  # nobody may come back for it, and asyncio would log that
        for _, response in self.questions:
            if not response.done():
                response.set_result(types.ElicitResult(action="cancel"))
        self._changed.set()


def answer_call(call_id: str, response: types.ElicitResult) -> LiveCall | None:
    """Pass an answer to the call that waits for it. Return None if this process has none."""
    if call := _waiting.pop(call_id, None):
        call.answer(response)
    return call


class LiveCalls:
    """The calls that are open on one connection."""

    def __init__(self) -> None:
        self._calls: set[LiveCall] = set()
        self._cut_off: dict[str | None, float] = {}  # when a call of each user last was
        self._closed = False

    def start(self, work: Coroutine[Any, Any, Any], user: str | None) -> LiveCall:
        call = LiveCall(work, user)
        self._calls.add(call)
        call.task.add_done_callback(lambda _: self._ended(call))
        return call

    def close(self) -> None:
        """Take no more questions, and give up the calls that wait for an answer."""
        self._closed = True
        for call in list(self._calls):
            if call.id in _waiting:
                call.drop()

    async def on_elicitation(
        self, context: object, params: types.ElicitRequestParams
    ) -> types.ElicitResult | types.ErrorData:
        try:
            form = form_of(params)
            if len(_waiting) >= MAX_WAITING:
                raise ValueError(f"{MAX_WAITING} questions are waiting already")
            call = await self._asker()
            if self._closed:
                raise ValueError("the client is closing")
        except ValueError as error:
            message = f"The question was not put to the user, because {error}."
            return types.ErrorData(code=types.INVALID_REQUEST, message=message)
        return await call.ask(form)

    async def _asker(self) -> LiveCall:
        """Find the call that asks. It cannot end before it is answered, and the others can."""
        suspects = [call for call in self._calls if not call.questions] or list(self._calls)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(MATCH_SECONDS):
                while len(tasks := [c.task for c in suspects if not c.task.done()]) > 1:
                    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        left = [call for call in suspects if call.task.cancelled() or not call.task.done()]
        if len(left) != 1 or left[0].task.done() or self._strays() - {left[0].user}:
            raise ValueError("it is not clear which call it belongs to")
        return left[0]

    def _strays(self) -> set[str | None]:
        since = time.monotonic() - STRAY_SECONDS
        self._cut_off = {user: at for user, at in self._cut_off.items() if at > since}
        return set(self._cut_off)

    def _ended(self, call: LiveCall) -> None:
        self._calls.discard(call)
        if call.task.cancelled():
            self._strays()  # forgets the old ones
            self._cut_off[call.user] = time.monotonic()


def form_of(params: object) -> Form:
    """Read what a server asks for, or raise ValueError."""
    if not isinstance(params, types.ElicitRequestFormParams):
        raise ValueError("only a form can be answered")
    return read_form(params.message, params.requested_schema)
