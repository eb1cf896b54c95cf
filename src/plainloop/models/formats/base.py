"""What every format has in common: one request out, and one reply back, streamed or not."""

import hashlib
import json
import logging
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import msgspec

from plainloop._util.http import ErrorResponse, HttpClient
from plainloop._util.redaction import describe, redact
from plainloop._util.text import one_line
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
    parsed,
)
from plainloop.models.formats import markup, schemas, turns
from plainloop.models.formats.endpoint import Endpoint
from plainloop.protocols import OnText

T = TypeVar("T")

# A piece of a reply, with the provider's own fields for it. None is all the provider's own.
Part = tuple[str | Call | None, Json]

MAX_REPORTED_TOKENS = 100_000_000  # a count above this is a server's mistake

decode_object = msgspec.json.Decoder(Json).decode

_FINISH_REASONS: dict[Finish, re.Pattern[str]] = {
    "stop": re.compile(
        r"stop(_sequence|ped)?|end(_turn|_of_turn)?|eos(_token)?|complete(d)?|finished|normal"
        r"|tool_(calls?|use)|function_call"
    ),
    "length": re.compile(
        r"(model_)?length|max_(output_|completion_|new_)?tokens|model_context_window_exceeded"
        r"|pause_turn"
    ),
    "refused": re.compile(
        r".*(content.?filter|safety|recitation|prohibited|blocklist|guardrail).*"
        r"|sensitive|refusal|spii"
    ),
}
_BROKE_OFF = re.compile(r".*(error|abort|timeout|malformed|insufficient_system_resource).*")
_KEEP_ALIVES = (b"", b"null", b"ping", b"keep-alive", b"keepalive", b"heartbeat")
_OPEN_HALF = re.compile('[\ud800-\udbff](?=")')
_CLOSING_HALF = re.compile('(?<=")[\udc00-\udfff]')


class Reader(ABC):
    """Puts one reply together. Each method may raise ModelError."""

    def __init__(self, wire: "Wire", on_text: OnText | None) -> None:
        self.wire = wire
        self.on_text = on_text
        self.on_reasoning: OnText | None = None
        self.begun = False  # the model has set to work, so a failure may still be billed
        self.streamed = True
        self._open_half = ""  # of a character that a server has cut between two events

    @abstractmethod
    def event(self, data: bytes) -> bool:
        """Take one event of a stream, and return whether it is the last."""

    @abstractmethod
    def body(self, data: bytes) -> None:
        """Take a whole response."""

    @abstractmethod
    def reply(self) -> Reply | None:
        """Return the reply, or None if the stream stopped before its end."""

    def decode(self, data: bytes, decoder: Callable[[bytes], T]) -> T:
        """Decode JSON, forgiving NaN, broken UTF-8 and half characters, which servers do send."""
        try:
            return decoder(data)
        except (msgspec.DecodeError, UnicodeDecodeError):
            if self.streamed and data.strip().lower() in _KEEP_ALIVES:
                return decoder(b"{}")
            value = json.loads(
                data.decode(errors="replace"), parse_float=_finite, parse_constant=_finite
            )
        if isinstance(value, list):  # no reply is one, but Google's errors are
            raise self.failure(value)
        text = json.dumps(value, ensure_ascii=False)
        text = _CLOSING_HALF.sub(lambda half: self._open_half + half[0], text, count=1)
        self._open_half = "".join(_OPEN_HALF.findall(text)[-1:])
        text = _OPEN_HALF.sub("", text)
        return decoder(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode())

    def typed_event(self, data: bytes) -> tuple[str, Json]:
        """Decode an event of Responses or Messages. One without a type is a gateway's error."""
        if data.strip() in (b"", b"[DONE]"):
            return "", {}
        event = self.decode(data, decode_object)
        return event.get("type", "error" if event else ""), event

    def failure(self, error: Any) -> ErrorResponse:
        """Make the exception for an error that came with status 200."""
        return ErrorResponse(200, msgspec.json.encode(error), billed=self.begun)

    def split_thinking(self, text: str) -> tuple[str, str]:
        return (
            markup.split_thinking(text, self.wire.provider.think_tag) if "<" in text else ("", text)
        )

    def assemble(
        self, parts: list[Part], finish: Finish, usage: Usage | None, *, bound: bool = False
    ) -> Reply:
        """Build a reply whose reasoning state notes only where its texts and calls stood.

        They are stored once, in the reply, since a guard may change them.
        """
        if self.streamed:
            parts = list(_without_repeats(parts))
        _, text = self.split_thinking("".join(p for p, _ in parts if isinstance(p, str)))
        calls = tuple(part for part, _ in parts if isinstance(part, Call))
        layout = [
            ["own" if part is None else "call" if isinstance(part, Call) else len(part), fields]
            for part, fields in parts
        ]
        state = Reasoning(self.wire.origin, layout, bound) if any(own for _, own in parts) else None
        return Reply(text, calls, finish=finish, usage=usage, reasoning=state)


class Wire(ABC):
    """One model at one endpoint, in one format."""

    path: ClassVar[str]
    history: ClassVar[str] = "messages"  # the field that holds the conversation
    headers: ClassVar[dict[str, str]] = {}

    def __init__(self, endpoint: Endpoint, timeout: float | None, options: Json) -> None:
        provider = endpoint.provider
        self.provider = provider
        self.model = endpoint.model
        caching = {"cache_control": {"type": "ephemeral"}} if provider.asks_for_cache else {}
        self.options: Json = {k: v for k, v in (caching | options).items() if v is not None}
        self._sends_cache_key = provider.cache_key and "prompt_cache_key" not in options
        for name in ("temperature", "top_p", "top_k"):
            if not provider.sampling and self.options.pop(name, None) is not None:
                logging.getLogger("plainloop").warning(
                    "%s takes no %s: left out.", self.model, name
                )
        self.thinks = bool(self.options.get("enable_thinking", provider.thinks))
        thinking = self.options.get("thinking")
        budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
        self.thinking_budget: int = budget or self.options.get("thinking_budget") or 0
        self._last_tools = schemas.FittedTools((), provider)

        path = endpoint.url.path.rstrip("/").removesuffix(self.path)
        if self.path.startswith("/v1/"):  # people write such a base with and without it
            path = path.removesuffix("/v1")
        url = endpoint.url.with_path(path + self.path)
        self.origin = f"{url.with_user(None)} {self.model}"  # see Reasoning
        headers = self.headers | self.options.pop("extra_headers", {})
        if not provider.keep_alive:
            headers = {"Connection": "close"} | headers
        self._client = HttpClient(url.with_query(endpoint.url.query), headers, timeout)

    @abstractmethod
    def reader(self, on_text: OnText | None) -> Reader: ...

    @abstractmethod
    def opening(self, request: Request, tools: list[ToolSpec]) -> Json:
        """Build the body without any message. It is reused for as long as the prompt only grows."""

    @abstractmethod
    def extend(self, history: list[Any], messages: list[Message], previous_role: str) -> None:
        """Add messages to the body's conversation."""

    @abstractmethod
    def closing(self, request: Request, stream: bool) -> Json:
        """Build the fields that may differ from one step to the next."""

    async def complete(
        self, request: Request, on_text: OnText | None, credentials: Mapping[str, str]
    ) -> Reply:
        """Make one attempt, or raise ModelError."""
        tools = self._fit_tools(request)
        sent = self._encode(request, tools, stream=on_text is not None)
        reader = self.reader(on_text)
        reader.on_reasoning = request.on_reasoning
        try:
            reply = await self._exchange(sent, reader, credentials)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            problem = f"The reply is not in the expected format ({describe(error)})"
            raise ModelError(f"{problem}: check base_url.", "transient", billed=True) from None
        is_empty = not (reply.text or reply.calls) and reply.finish == "stop"
        if is_empty and reply.usage and reply.usage.output_tokens >= request.max_output:
            return reply.replace(finish="length")  # whatever the server calls it
        if tools.has_aliases:
            return reply.replace(calls=tuple(map(tools.without_aliases, reply.calls)))
        return reply

    async def _exchange(self, sent: bytes, reader: Reader, credentials: Mapping[str, str]) -> Reply:
        try:
            body = await self._client.post(sent, reader.event, credentials)
        except ModelError as error:
            # A stream is judged by its events, whatever becomes of the connection after them.
            if error.kind == "transient" and (reply := reader.reply()):
                return reply
            raise
        if body is not None:
            reader.streamed = False
            reader.body(body)
        if reply := reader.reply():
            return reply
        raise ModelError("The reply stopped before its end.", "transient", billed=True)

    def _fit_tools(self, request: Request) -> schemas.FittedTools:
        tools: schemas.FittedTools = request.cache.get((self, "tools"), self._last_tools)
        if tools.originals != request.tools:
            tools = self._last_tools = schemas.FittedTools(request.tools, self.provider)
        request.cache[self, "tools"] = tools
        return tools

    def _encode(self, request: Request, tools: schemas.FittedTools, *, stream: bool) -> bytes:
        """Encode the messages that are new since the last request, and reuse the others."""
        provider = self.provider
        made_for, body, done = request.cache.pop(Wire, (None, None, 0))
        if provider.alternates or not provider.system_role:  # then the last turn may have grown
            made_for = None
            request = request.replace(messages=turns.alternate(self.fit_media(request.messages)))
        if not provider.system_role:
            request = turns.without_system_role(request)
        if made_for != (self, request.learned):
            body, done = self.opening(request, tools.specs), 0
            if self._sends_cache_key and request.conversation_id:
                digest = hashlib.sha256(request.conversation_id.encode())
                body["prompt_cache_key"] = digest.hexdigest()[:32]

        new = self.fit_media(request.messages[done:])
        if tools.has_aliases:
            new = [m.replace(calls=tuple(map(tools.with_aliases, m.calls))) for m in new]
        self.extend(body[self.history], new, request.messages[done - 1].role if done else "")
        request.cache[Wire] = (self, dict(request.learned)), body, len(request.messages)
        return msgspec.json.encode(body | self.closing(request, stream))

    def fit_media(self, messages: Sequence[Message]) -> list[Message]:
        """Put notes in place of what the model cannot take. Do so before any turns are joined."""
        images, pdf = self.provider.images, bool(self.provider.pdf)
        if not (images and pdf) and any(message.media for message in messages):
            return turns.without_media(messages, self.model, images=images, pdf=pdf)
        return list(messages)

    def own_reasoning(self, message: Message) -> Any:
        """Return a message's reasoning state, if this endpoint made it."""
        reasoning = message.reasoning
        return reasoning.data if reasoning and reasoning.origin == self.origin else None

    def parts(self, message: Message) -> Iterator[Part]:
        """Take a message apart again as `Reader.assemble` got it."""
        layout = self.own_reasoning(message) or ()
        text, calls = message.text, iter(message.calls)
        unchanged = len(text) == sum(place for place, _ in layout if isinstance(place, int))
        for place, fields in layout:
            if place == "own":
                yield None, fields
            elif place == "call":
                if call := next(calls, None):
                    yield call, fields
            elif piece := text[: place if unchanged else None]:
                yield piece, fields
                text = text[len(piece) :]
        if text:
            yield text, {}
        yield from ((call, {}) for call in calls)

    def call_id(self, given: str) -> str:
        """Return an id that the provider accepts, the same in every request and every process."""
        if not self.provider.call_id or re.fullmatch(self.provider.call_id, given):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    def output_format(self, request: Request) -> Json | None:
        """Return the answer's schema as OpenAI takes it, if the provider can enforce it here."""
        schema, provider = request.output_schema, self.provider
        safe = provider.json_mode and (provider.json_with_tools or not request.tools)
        if not (schema and safe and schema.get("type") == "object") or self.thinks:
            return None
        strict = schemas.strict(schema)
        return {"name": "answer", "schema": strict or schemas.loose(schema), "strict": bool(strict)}


def raw(value: object) -> msgspec.Raw:
    """Encode a value once, to be copied as it is into each later request."""
    return msgspec.Raw(msgspec.json.encode(value))


def name_and_description(tool: ToolSpec) -> Json:
    return {"name": tool.name, "description": tool.description}


def as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()


def read_finish(reason: str) -> Finish:
    """Translate a provider's reason for ending a reply. One that we do not know is a failure."""
    for finish, pattern in _FINISH_REASONS.items():
        if pattern.fullmatch(reason.lower()):
            return finish
    shown = one_line(redact(reason), 100)
    if _BROKE_OFF.fullmatch(reason.lower()):
        raise ModelError(f"The reply broke off ({shown}).", "transient", billed=True)
    raise ModelError(
        f"The reply ended for a reason that plainloop does not know ({shown}), so it may be "
        "incomplete: look that reason up in the provider's documentation.",
        billed=True,
        blames_prompt=False,
    )


def is_early_end(reason: str) -> bool:
    """Tell whether a reason is known to mean that the reply is not whole."""
    patterns = _FINISH_REASONS["length"], _FINISH_REASONS["refused"], _BROKE_OFF
    return any(pattern.fullmatch(reason.lower()) for pattern in patterns)


def repeat_detector() -> Callable[[Call], bool]:
    """Make a test for a call that a stream has sent before, with the same id and arguments."""
    seen = set()

    def is_repeat(call: Call) -> bool:
        key = msgspec.json.encode(parsed(call), order="sorted")
        repeated = key in seen
        seen.add(key)
        return repeated

    return is_repeat


def _without_repeats(parts: list[Part]) -> Iterator[Part]:
    is_repeat = repeat_detector()
    for part, fields in parts:
        if not (isinstance(part, Call) and part.id and is_repeat(part)):
            yield part, fields


def read_counts(values: Iterable[Any]) -> list[int] | None:
    """Read token counts, with 0 for a missing one. Return None if any is impossible."""
    try:
        counts = [int(float(value)) if value else 0 for value in values]
    except (TypeError, ValueError, OverflowError):
        return None
    return counts if min(counts) >= 0 and max(counts) <= MAX_REPORTED_TOKENS else None


def openai_usage(
    usage: Json | None, input_name: str, output_name: str, *, reasoning_apart: bool = False
) -> Usage | None:
    """Read the usage of Chat or Responses, which differ only in two names."""
    if not usage:
        return None
    cache = usage.get(input_name + "_details") or {}
    hits = cache.get("cached_tokens") or usage.get("prompt_cache_hit_tokens")
    counts = read_counts(
        [
            usage.get(input_name),
            usage.get(output_name),
            usage.get("total_tokens"),
            (usage.get(output_name + "_details") or {}).get("reasoning_tokens"),
            hits or usage.get("cached_tokens"),
            cache.get("cache_write_tokens"),
        ]
    )
    if counts is None:
        return None
    given, output, total, reasoning, cache_read, cache_write = counts
    if not given or (usage.get(output_name) is None and not total):
        return None  # half a bill would pass for a cheap one
    # Some providers leave reasoning out of the output. Not all of them say how much it was.
    if reasoning_apart or reasoning > output:
        output += reasoning
    return Usage(
        input_tokens=given,
        output_tokens=max(output, total - given),
        cache_read_tokens=cache_read,
        cache_write_tokens=cache_write,
        reasoning_tokens=reasoning,
    )


def _finite(number: str) -> float | None:
    return float(number) if math.isfinite(float(number)) else None
