"""The agent as a Chat Completions model. Only what is safe for a customer goes out this way."""

import contextlib
import time
from collections.abc import AsyncGenerator
from typing import Annotated, Literal

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.responses import Response

from plainloop.errors import SetupError
from plainloop.messages import Json
from plainloop.runs.result import Result
from plainloop.service import RunHandle
from plainloop.web.context import Endpoint, RequestContext
from plainloop.web.responses import HEARTBEAT, event_stream, frame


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


async def models(context: RequestContext) -> Json:
    """List the agent, as the only model."""
    return {"object": "list", "data": [_model(context, context.agent.name)]}


async def model(context: RequestContext) -> Json:
    """Describe the agent, if this is its name."""
    return _model(context, context.request.path_params["model"])


async def complete(context: RequestContext, body: Completion) -> Json | Response:
    """Run the agent on the last message, with those before it as history."""
    *history, last = body.messages
    name = _model(context, body.model)["id"]
    if last.get("role") != "user":
        raise SetupError("The last message is the agent's goal, so give it the role `user`.")
    run = await context.service.start(
        context.caller,
        last.get("content") or "",
        history=history,
        user=body.user or None,
        key=await _key(context),
    )
    run_id = context.service.rights.id_for(context.caller, run.id)
    head = {"id": f"chatcmpl-{run_id}", "created": int(time.time()), "model": name}
    if body.stream:
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        head["object"] = "chat.completion.chunk"
        return event_stream(_chunks(context, run, head, with_usage=with_usage))
    result = await context.service.result(run, wait=True)
    message = {"role": "assistant", "content": str(result)}
    choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
    more = {"object": "chat.completion", "usage": _usage(result), "outcome": result.outcome}
    return head | more | {"choices": choices}


async def _key(context: RequestContext) -> str:
    """Name the request. OpenAI's clients send no key, but they count their retries."""
    if context.idempotency_key is not None:
        return context.idempotency_key
    count = context.request.headers.get("x-stainless-retry-count", "")
    is_retry = count.isdecimal() and count.strip("0") != ""
    body = await context.raw_body()
    return await context.service.key_for_attempt(context.caller, body, is_retry=is_retry)


async def _chunks(
    context: RequestContext, run: RunHandle, head: Json, *, with_usage: bool
) -> AsyncGenerator[bytes, None]:
    def chunk(delta: Json, finish: str | None = None, **more: str) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return frame(head | more | {"choices": [choice]})

    yield chunk({"role": "assistant", "content": ""})
    async with contextlib.aclosing(context.service.follow_text(run)) as batches:
        async for pieces in batches:
            yield b"".join(chunk({"content": piece}) for piece in pieces) or HEARTBEAT
    result = await context.service.result(run)
    yield chunk({}, "stop", outcome=result.outcome)
    if with_usage:
        yield frame(head | {"choices": [], "usage": _usage(result)})
    yield b"data: [DONE]\n\n"


def _model(context: RequestContext, name: str) -> Json:
    if name != context.agent.name:
        raise HTTPException(404, f"There is no such model: ask for {context.agent.name!r}.")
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
