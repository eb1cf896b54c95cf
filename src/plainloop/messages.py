"""What a prompt and a reply are made of, in no provider's format."""

import base64
import copy
import json
import mimetypes
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence, Set
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import msgspec

from plainloop._util.json_repair import parse_json
from plainloop._util.text import Size, encodable, measure
from plainloop.errors import SetupError

Json = dict[str, Any]
Finish = Literal["stop", "length", "refused"]

MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
MAX_MEDIA_BYTES = 32_000_000
CENT_DIVISOR = 1e4  # dollars per million tokens, over this, is cents per token


class Value(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """Frozen, and stored as JSON without the fields that hold their default."""

    if TYPE_CHECKING:

        def replace(self, **changes: Any) -> Self: ...

    else:
        # A copy with some fields changed. It runs for every event, so it is not wrapped.
        replace = msgspec.Struct.__replace__


class Media(Value, frozen=True):
    """An image or a PDF, for a goal or a tool's result."""

    data: bytes
    mime: str
    name: str = ""

    def __post_init__(self) -> None:
        what = self.name or "An attachment"
        if self.mime not in MEDIA_TYPES:
            raise SetupError(f"{what} is {self.mime}; attach a PNG, JPEG, GIF, WebP or PDF.")
        if not 0 < len(self.data) <= MAX_MEDIA_BYTES:
            raise SetupError(f"{what} has {len(self.data):,} bytes; attach 1 byte to 32 MB.")

    def __repr__(self) -> str:
        return f"Media({self.name!r}, {self.mime}, {len(self.data):,} bytes)"

    @property
    def url(self) -> str:
        return f"data:{self.mime};base64,{base64.b64encode(self.data).decode()}"

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> Self:
        file = Path(path)
        mimetypes.add_type("image/webp", ".webp")  # Python 3.11 does not know it
        return cls(
            file.read_bytes(), mimetypes.guess_type(file)[0] or "of no known type", file.name
        )


class Call(Value, frozen=True):
    """A model's request to run a tool."""

    name: str
    arguments: Json = {}
    id: str = ""
    # A model hands over argument text here, as it came. The runtime moves what it can parse
    # to `arguments`, so in the journal this is set only on a call that must not run.
    unparsed: str | None = None
    via: str = ""  # the tool through which the model made it: see `Tool.dispatches`

    def copy(self) -> Self:
        """Copy the call for a user's code, which then cannot change what runs."""
        return self.replace(arguments=copy.deepcopy(self.arguments))


class Reasoning(Value, frozen=True):
    """Opaque state that goes back unchanged to the endpoint that made it, and to no other."""

    origin: str
    data: Any
    bound: bool = False  # signed over the prompt before it, so it is dropped when that changes


class Usage(Value, frozen=True):
    """Tokens. Input includes cache reads and writes; output includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
        )

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens


class Message(Value, frozen=True):
    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    source: str = ""  # goal, history, model, result, runtime, sent, summary, or an extension's
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # of the call that a tool message answers
    ok: bool = True
    media: tuple[Media, ...] = ()
    reasoning: Reasoning | None = None


class ToolSpec(Value, frozen=True):
    """A tool as a model sees it."""

    name: str  # within [A-Za-z0-9_-]{1,64}, which every provider accepts
    description: str
    schema: Json
    label: str = ""  # the name as the user spelt it, if that differs
    builtin: bool = False
    general: bool = False  # it leads to other tools, so it suits any request


class Rate(Value, frozen=True):
    """US dollars per million tokens, for requests with more input tokens than `above`."""

    input: float
    output: float
    cache_read: float | None = None  # None: as input
    cache_write: float | None = None
    above: int = 0


class ModelInfo(Value, frozen=True):
    """What the loop must know of a model before it makes a request."""

    name: str
    rates: tuple[Rate, ...] = ()  # by rising `above`; empty if the price is unknown
    context_window: int | None = None
    max_output: int = 8192
    retries: int = 3
    prompted: bool = False  # tools are described, and called, in plain text
    overhead: int = 0  # at most this many input tokens are added on the way to the model
    # For a paid model with no known price: the high rates at which the default ceiling holds it.
    assumed_rates: tuple[Rate, ...] = ()
    output_limit: int | None = None  # the most that the model can write in one reply, if known
    obeys_cap: bool = True  # False if it may write, or think, past `Request.max_output`

    def rate_for(self, input_tokens: int, *, assumed: bool = False) -> Rate | None:
        """Return the tier for a request of this size; if `assumed`, also for an unknown price."""
        rates = self.rates or (self.assumed_rates if assumed else ())
        for rate in reversed(rates):
            if input_tokens > rate.above:
                return rate
        return rates[0] if rates else None

    def cost_cents(self, usage: Usage, *, assumed: bool = False) -> float | None:
        rate = self.rate_for(usage.input_tokens, assumed=assumed)
        if rate is None:
            return None
        read, written = usage.cache_read_tokens, usage.cache_write_tokens
        return (
            max(usage.input_tokens - read - written, 0) * rate.input
            + read * (rate.input if rate.cache_read is None else rate.cache_read)
            + written * (rate.input if rate.cache_write is None else rate.cache_write)
            + usage.output_tokens * rate.output
        ) / CENT_DIVISOR


_PDF_PAGE = re.compile(rb"/Type\s*/Page\b")


def measure_message(message: Message) -> Size:
    text = message.text + message.call_id
    if message.calls or message.reasoning:
        text += msgspec.json.encode((message.calls, message.reasoning)).decode()
    size, parts = measure(text), 1 + len(message.calls)
    pages = sum(map(_pages, message.media)) if message.media else 0
    # The constants allow for the markers around a message and each call, and for each image.
    return Size(size.tokens + 12 * parts + 1600 * pages, size.bound + 40 * parts + 5000 * pages)


def _pages(media: Media) -> int:
    if media.mime != "application/pdf":
        return 1
    # A PDF may compress its page list, and then its size is all there is to go by.
    return len(_PDF_PAGE.findall(media.data)) or len(media.data) // 10_000 + 1


CUT_OFF = "(cut off at the output limit)"
LEAKED = "(written into the text, and not made as a call)"

# Ids end up in commands and URLs that people run, so a model does not get to pick odd ones.
_PLAIN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,63}")


def with_distinct_ids(
    calls: list[Call], taken: Collection[str], prefix: str = "call"
) -> tuple[Call, ...]:
    """Give each call a plain, new id, since providers repeat and omit them."""
    found: dict[str, Call] = {}
    number = len(taken)
    for call in calls:
        while call.id in taken or call.id in found or not _PLAIN_ID.fullmatch(call.id):
            number += 1
            call = call.replace(id=f"{prefix}_{number}")
        found[call.id] = call
    return tuple(found.values())


def parsed(call: Call) -> Call:
    """Parse the argument text of a call. Text that is no JSON object stays unparsed."""
    if call.unparsed is None:
        return call
    try:
        arguments = parse_json(call.unparsed)
        if isinstance(arguments, str):  # encoded twice
            arguments = parse_json(arguments)
    except ValueError:
        return call
    return Call(call.name, arguments, call.id) if isinstance(arguments, dict) else call


class Request(Value, frozen=True):
    """One prompt. Each call in `messages` is followed by its result, under a distinct id."""

    instructions: str
    messages: Sequence[Message]
    tools: tuple[ToolSpec, ...] = ()
    max_output: int = 8192  # the money ceiling rests on the model obeying this
    answer_only: bool = False  # the tools stay listed, but must not be called
    parallel: bool = True  # whether one reply may hold several calls
    output_schema: Json | None = None  # what the answer must match; `instructions` says so too
    # A model's scratch space. It is the same dict for as long as the prompt only grows.
    cache: dict[Hashable, Any] = msgspec.field(default_factory=dict)
    conversation_id: str = ""  # the same on every turn of a thread, and names no user
    correcting: bool = False  # the last answer did not fit `output_schema`
    learned: Json = {}  # what refusals have taught in this conversation: see `ModelError`
    on_reasoning: Callable[[str], None] | None = None  # a model may stream its thoughts to this


class Reply(Value, frozen=True):
    text: str = ""
    calls: tuple[Call, ...] = ()
    finish: Finish = "stop"
    usage: Usage | None = None  # None if the provider did not report it
    reasoning: Reasoning | None = None


def as_openai(message: Message) -> Json:
    item: Json = {"role": message.role, "content": message.text}
    if message.role == "tool":
        item["tool_call_id"] = message.call_id
    elif message.media:
        item["content"] = [{"type": "text", "text": message.text}, *map(media_part, message.media)]
    if message.calls:
        item["content"] = message.text or None
        item["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                # Always valid JSON, so that one broken call cannot break every later request.
                "function": {
                    "name": call.name,
                    "arguments": msgspec.json.encode(call.arguments).decode(),
                },
            }
            for call in message.calls
        ]
    return item


def media_part(media: Media) -> Json:
    if media.mime == "application/pdf":
        return {
            "type": "file",
            "file": {"filename": media.name or "file.pdf", "file_data": media.url},
        }
    return {"type": "image_url", "image_url": {"url": media.url}}


_UNSAFE_IN_NAME = re.compile(r"[^A-Za-z0-9_-]")


def safe_name(name: str) -> str:
    return _UNSAFE_IN_NAME.sub("_", name)[:64] or "_"


Content = str | Sequence[str | Media | PathLike[str] | Mapping[str, Any]]


def read_content(content: Content) -> tuple[str, tuple[Media, ...]]:
    """Read text, or a list of texts, Media, file paths and OpenAI-style parts."""
    parts = [
        _content_part(part)
        for part in (content if isinstance(content, list | tuple) else [content])
    ]
    text = "\n".join(part for part in parts if isinstance(part, str))
    return encodable(text), tuple(part for part in parts if isinstance(part, Media))


def _content_part(part: Any) -> str | Media:
    if isinstance(part, str | Media):
        return part
    if isinstance(part, PathLike):
        try:
            return Media.from_file(part)
        except OSError as error:
            raise SetupError(f"Cannot attach {part} ({error.strerror}): check the path.") from None
    match part:
        case {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"image_url": {"url": str(url)}} | {"file": {"file_data": str(url)}}:
            kind, found, data = url.removeprefix("data:").partition(";base64,")
            if not found:
                raise SetupError(
                    "Attach the file itself, as Media or a data: URL, not a link to it."
                )
            name = file.get("filename") if isinstance(file := part.get("file"), dict) else None
            try:
                content = base64.b64decode(data)
            except ValueError:
                raise SetupError("An attachment's data is not base64: encode it again.") from None
            return Media(content, kind, str(name or ""))
    raise SetupError(f"A message holds text, Media or file paths, not {type(part).__name__}.")


def as_json(value: object, what: str, max_bytes: int) -> str:
    """Encode a caller's value, or raise SetupError if JSON cannot hold it as it is."""
    try:
        encoded = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_as_plain).encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise SetupError(f"{what} must be something that JSON can hold ({error}).") from None
    if len(encoded) > max_bytes:
        raise SetupError(f"{what} has {len(encoded):,} bytes as JSON: keep it to {max_bytes:,}.")
    return encoded.decode()


def _as_plain(value: object) -> Any:
    """Convert a value that has a usual form in JSON, such as a date or a pydantic model."""
    import pydantic_core  # slow to import

    if isinstance(value, Set | bytes | Iterator):
        raise TypeError(f"it holds a {type(value).__name__}")
    return pydantic_core.to_jsonable_python(value)
