"""The agent as a Chat Completions model. Only what is safe for a customer goes out this way."""

import time
from collections.abc import AsyncIterator
from typing import Annotated, Literal

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.responses import Response

from plainloop.errors import SetupError
from plainloop.events import Noted, Replied, RequestFailed, TextDelta
from plainloop.messages import Json
from plainloop.result import Result
from plainloop.web.runner import Live
from plainloop.web.visit import HEARTBEAT, Endpoint, Visit, event_stream, frame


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


async def models(visit: Visit) -> Json:
    """The agent, as the only model."""
    return {"object": "list", "data": [_model(visit, visit.agent.name)]}


async def model(visit: Visit) -> Json:
    """The agent, if this is its name."""
    return _model(visit, visit.request.path_params["model"])


async def complete(visit: Visit, body: Completion) -> Json | Response:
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


async def _chunks(visit: Visit, live: Live, head: Json, with_usage: bool) -> AsyncIterator[bytes]:
    sent = begun = draft = ""  # `begun` is the part of an answer that was cut off

    def chunk(delta: Json, finish: str | None = None, **more: str) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return frame(head | more | {"choices": [choice]})

    def catch_up(text: str) -> bytes:
        """What is sent cannot be taken back, so a reply that starts over is not said twice."""
        nonlocal sent
        if sent.startswith(text):
            return b""
        new, sent = text[len(sent) :] if text.startswith(sent) else f"\n\n{text}", text
        return chunk({"content": new})

    yield chunk({"role": "assistant", "content": ""})
    async for batch in visit.runner.follow(live.run_id, live=live):
        chunks = []
        for _, event in [] if visit.agent.output else batch:  # JSON goes out once it is valid
            if isinstance(event, TextDelta):
                if not begun.startswith(draft := draft + event.text):
                    chunks.append(catch_up(begun + draft.removeprefix(begun)))
            elif isinstance(event, Noted) and event.why == "cut_off":
                begun, draft = begun + draft.removeprefix(begun), ""
            elif isinstance(event, Noted) or (isinstance(event, Replied) and event.calls):
                begun = draft = ""
            elif isinstance(event, RequestFailed):
                draft = ""
        yield b"".join(chunks) if batch else HEARTBEAT
    result = await visit.agent.aresult(live.run_id)
    yield catch_up(str(result)) + chunk({}, "stop", outcome=result.outcome)
    if with_usage:
        yield frame(head | {"choices": [], "usage": _usage(result)})
    yield b"data: [DONE]\n\n"


def _model(visit: Visit, name: str) -> Json:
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
