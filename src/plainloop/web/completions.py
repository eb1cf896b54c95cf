"""The agent as a Chat Completions model. Only what is safe for a customer goes out this way."""

import time
from collections.abc import AsyncIterator
from typing import Annotated, Literal

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.responses import Response

from plainloop.errors import SetupError
from plainloop.events import Event, Noted, Replied, RequestFailed, TextDelta
from plainloop.messages import Json
from plainloop.runs.result import Result
from plainloop.web.runner import Live
from plainloop.web.visit import HEARTBEAT, Endpoint, RequestContext, event_stream, frame


class StreamOptions(Struct):
    include_usage: bool | None = None


class Completion(Struct):
    """Other fields are ignored: the agent has its own tools, settings and budget."""

    model: str
    messages: Annotated[list[Json], Meta(min_length=1)]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    n: Literal[1] | None = None


async def models(visit: RequestContext) -> Json:
    """The agent, as the only model."""
    return {"object": "list", "data": [_model(visit, visit.agent.name)]}


async def model(visit: RequestContext) -> Json:
    """The agent, if this is its name."""
    return _model(visit, visit.request.path_params["model"])


async def complete(visit: RequestContext, body: Completion) -> Json | Response:
    """Run the agent on the last message, with those before it as history."""
    *history, last = body.messages
    name = _model(visit, body.model)["id"]
    if last.get("role") != "user":
        raise SetupError("The last message is the agent's goal, so give it the role `user`.")
    live = await visit.start(last.get("content") or "", history, body.user or None, None, {})
    run_id = visit.app.access.id_for(visit.caller, live.run_id)
    head = {"id": f"chatcmpl-{run_id}", "created": int(time.time()), "model": name}
    if body.stream:
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        head["object"] = "chat.completion.chunk"
        return event_stream(_chunks(visit, live, head, with_usage))
    await visit.runner.wait(live.run_id, live)
    result = await visit.agent.aresult(live.run_id)
    message = {"role": "assistant", "content": str(result)}
    choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
    more = {"object": "chat.completion", "usage": _usage(result), "outcome": result.outcome}
    return head | more | {"choices": choices}


class _Said:
    """What the client has been sent. That cannot be taken back, so nothing is said twice."""

    def __init__(self) -> None:
        self._sent = self._draft = ""
        self._begun = ""  # the part of an answer that was cut off
        self._since: list[str] | None = None  # while the client is level: the pieces in neither

    def news(self, event: Event) -> str:
        if not isinstance(event, TextDelta):
            self._take_stock()
        elif self._since is not None:
            self._since.append(event.text)
            return event.text
        match event:
            case TextDelta():
                self._draft += event.text
                return "" if self._begun.startswith(self._draft) else self.up_to(self._answer())
            case Noted(why="cut_off"):
                self._begun, self._draft = self._answer(), ""
            case Noted() | Replied(calls=[_, *_]):
                self._begun = self._draft = ""
            case RequestFailed():
                self._draft = ""
        return ""

    def up_to(self, text: str) -> str:
        self._take_stock()
        if (sent := self._sent).startswith(text):
            return ""
        self._sent, self._since = text, []
        return text[len(sent) :] if text.startswith(sent) else f"\n\n{text}"

    def _answer(self) -> str:
        return self._begun + self._draft.removeprefix(self._begun)

    def _take_stock(self) -> None:
        more, self._since = "".join(self._since or ()), None
        self._sent, self._draft = self._sent + more, self._draft + more


async def _chunks(
    visit: RequestContext, live: Live, head: Json, with_usage: bool
) -> AsyncIterator[bytes]:
    def chunk(delta: Json, finish: str | None = None, **more: str) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return frame(head | more | {"choices": [choice]})

    said = _Said()
    yield chunk({"role": "assistant", "content": ""})
    async for batch in visit.runner.follow(live.run_id, live=live):
        # JSON goes out only once it is valid.
        texts = [] if visit.agent.output else [said.news(event) for _, event in batch]
        yield b"".join(chunk({"content": text}) for text in texts if text) if batch else HEARTBEAT
    result = await visit.agent.aresult(live.run_id)
    if rest := said.up_to(str(result)):
        yield chunk({"content": rest})
    yield chunk({}, "stop", outcome=result.outcome)
    if with_usage:
        yield frame(head | {"choices": [], "usage": _usage(result)})
    yield b"data: [DONE]\n\n"


def _model(visit: RequestContext, name: str) -> Json:
    if name != visit.agent.name:
        raise HTTPException(404, f"There is no such model: ask for {visit.agent.name!r}.")
    return {"id": name, "object": "model", "created": 0, "owned_by": "plainloop"}


def _usage(result: Result) -> Json:
    usage = result.usage
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
    }


ENDPOINTS = [
    Endpoint("GET", "/v1/models", models, None, Json, staff_only=False),
    Endpoint("GET", "/v1/models/{model:path}", model, None, Json, staff_only=False),
    Endpoint(
        "POST", "/v1/chat/completions", complete, Completion, Json, streams=True, staff_only=False
    ),
]
