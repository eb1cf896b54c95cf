"""What every wire format has in common: one request out, and one reply back, streamed or not."""

import hashlib
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import msgspec

from plainloop._util.redaction import describe
from plainloop.errors import ModelError
from plainloop.messages import (
    Call,
    Finish,
    Json,
    Message,
    Reasoning,
    Reply,
    Request,
    ToolSpec,
    Usage,
)
from plainloop.models import schemas
from plainloop.models.endpoint import Endpoint
from plainloop.models.failures import classify
from plainloop.models.http import HttpClient
from plainloop.models.markup import split_thinking
from plainloop.protocols import OnText

# A piece of a reply, with the provider's own fields for it. None is all the provider's own.
Part = tuple[str | Call | None, Json]

decode = msgspec.json.Decoder(Json).decode


class Reader(ABC):
    """Puts one reply together. Each method may raise ModelError."""

    def __init__(self, wire: "Wire", on_text: OnText | None) -> None:
        self.wire, self.on_text = wire, on_text
        self.begun = False  # the model has set to work, so a failure may still be billed

    @abstractmethod
    def event(self, data: bytes) -> None:
        """Take one event of a stream."""

    @abstractmethod
    def body(self, data: bytes) -> None:
        """Take a whole response."""

    @abstractmethod
    def reply(self) -> Reply | None:
        """None if the stream stopped before its end."""

    def failure(self, error: Any) -> ModelError:
        """For an error that came with status 200."""
        failure = classify(200, msgspec.json.encode(error))
        failure.billed |= self.begun
        return failure

    def assemble(
        self, parts: list[Part], finish: Finish, usage: Usage | None, *, bound: bool = False
    ) -> Reply:
        """Texts and calls are stored once, and a guard may change them: state notes their place."""
        _, text = split_thinking("".join(part for part, _ in parts if isinstance(part, str)))
        calls = tuple(part for part, _ in parts if isinstance(part, Call))
        layout = [
            ["own" if part is None else "call" if isinstance(part, Call) else len(part), fields]
            for part, fields in parts
        ]
        state = Reasoning(self.wire.origin, layout, bound) if any(own for _, own in parts) else None
        return Reply(text, calls, finish, usage, state)


class Wire(ABC):
    """One model at one endpoint."""

    path: ClassVar[str]
    history: ClassVar[str] = "messages"  # the field that holds the conversation
    headers: ClassVar[dict[str, str]] = {}

    def __init__(self, endpoint: Endpoint, timeout: float, options: Json) -> None:
        provider, base_url, model, _ = endpoint
        self.endpoint, self.provider, self.model = endpoint, provider, model
        caching = {"cache_control": {"type": "ephemeral"}} if provider.asks_for_cache else {}
        self.options: Json = {k: v for k, v in (caching | options).items() if v is not None}
        for name in ("temperature", "top_p", "top_k"):
            if not provider.sampling and self.options.pop(name, None) is not None:
                logging.getLogger("plainloop").warning("%s takes no %s: left out.", model, name)
        self.thinks = bool(self.options.get("enable_thinking", provider.thinks))
        asked = self.options.get("thinking")
        budget = asked.get("budget_tokens") if isinstance(asked, dict) else None
        self.thinking_budget: int = budget or self.options.get("thinking_budget") or 0

        path = base_url.path.rstrip("/").removesuffix(self.path)
        if self.path.startswith("/v1/"):  # people write such a base with and without it
            path = path.removesuffix("/v1")
        url = base_url.with_path(path + self.path)
        self.origin = f"{url.with_user(None)} {model}"  # see Reasoning
        headers = self.headers | endpoint.headers | self.options.pop("extra_headers", {})
        self._address = HttpClient(url.with_query(base_url.query), headers, timeout)

    @abstractmethod
    def reader(self, on_text: OnText | None) -> Reader: ...

    @abstractmethod
    def opening(self, request: Request) -> Json:
        """The body without any message. It stays as it is for as long as the prompt only grows."""

    @abstractmethod
    def extend(self, history: list[Any], request: Request, start: int) -> None:
        """Add the request's messages from `start` on."""

    @abstractmethod
    def closing(self, request: Request, stream: bool) -> Json:
        """The fields that may differ from one step to the next."""

    def encode(self, request: Request, stream: bool) -> bytes:
        wire, body, done = request.cache.pop(Wire, (None, None, 0))
        if wire is not self:
            body, done = self.opening(request), 0
        self.extend(body[self.history], request, done)
        request.cache[Wire] = self, body, len(request.messages)
        return msgspec.json.encode(body | self.closing(request, stream))

    async def complete(self, request: Request, on_text: OnText | None) -> Reply:
        sent, reader = self.encode(request, on_text is not None), self.reader(on_text)
        try:
            body = await self._address.post(sent, reader.event)
            if body is not None:
                reader.body(body)
            reply = reader.reply()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            problem = (
                f"The reply is not in the expected format ({describe(error)}): check base_url."
            )
            raise ModelError(problem, "transient", billed=True) from None
        if reply is None:
            raise ModelError("The reply stopped before its end.", "transient", billed=True)
        return reply

    def forget_reasoning(self, request: Request) -> None:
        """Send the messages so far without their state, from now on."""
        request.cache.pop(Wire, None)
        bare = [message.replace(reasoning=None) for message in request.messages]
        self.encode(request.replace(messages=bare), stream=False)

    def own_reasoning(self, message: Message) -> Any:
        """A message's reasoning state, if this endpoint made it."""
        reasoning = message.reasoning
        return reasoning.data if reasoning and reasoning.origin == self.origin else None

    def parts(self, message: Message) -> Iterator[Part]:
        """The reverse of `Reader.assemble`."""
        layout, text, calls = self.own_reasoning(message) or (), message.text, iter(message.calls)
        whole = len(text) == sum(place for place, _ in layout if isinstance(place, int))
        for place, fields in layout:
            if place == "own":
                yield None, fields
            elif place == "call":
                if call := next(calls, None):
                    yield call, fields
            elif piece := text[: place if whole else None]:
                yield piece, fields
                text = text[len(piece) :]
        if text:
            yield text, {}
        yield from ((call, {}) for call in calls)

    def call_id(self, given: str) -> str:
        """An id that the provider accepts. It is the same in every request and every process."""
        if not self.provider.call_id or re.fullmatch(self.provider.call_id, given):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    def output_format(self, request: Request) -> Json | None:
        """The answer's schema as OpenAI takes it, if the provider can enforce it here."""
        schema, provider = request.output_schema, self.provider
        safe = provider.json_mode and (provider.json_with_tools or not request.tools)
        if not (schema and safe and schema.get("type") == "object") or self.thinks:
            return None
        strict = schemas.strict(schema)
        return {"name": "answer", "schema": strict or schema, "strict": strict is not None}


def raw(value: object) -> msgspec.Raw:
    """Encoded now, and copied as it is into each later request."""
    return msgspec.Raw(msgspec.json.encode(value))


def named(tool: ToolSpec) -> Json:
    return {"name": tool.name, "description": tool.description}


def typed_event(data: bytes) -> tuple[str, Json]:
    """An event of Responses or Messages, and its type. One without a type is a gateway's error."""
    event = decode(data) if data.strip() not in (b"", b"[DONE]") else {}
    return event.get("type", "error" if event else ""), event


def as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()


def openai_usage(usage: Json | None, read: str, written: str, apart: bool = False) -> Usage | None:
    """The two formats differ only in their names for the tokens read and written."""
    if not usage:
        return None
    given, output, total = int(usage.get(read) or 0), usage.get(written), usage.get("total_tokens")
    thought = int((usage.get(written + "_details") or {}).get("reasoning_tokens") or 0)
    if given <= 0 or (output is None and not total):
        return None  # half a bill would pass for a cheap one
    # Some providers leave reasoning out of the output. Not all of them say how much it was.
    output = output or 0
    output = max(output + thought if apart or thought > output else output, (total or 0) - given)
    cache = usage.get(read + "_details") or {}
    hits = cache.get("cached_tokens") or usage.get("prompt_cache_hit_tokens")
    hits = int(hits or usage.get("cached_tokens") or 0)
    return Usage(
        given, max(int(output), 0), hits, int(cache.get("cache_write_tokens") or 0), thought
    )
