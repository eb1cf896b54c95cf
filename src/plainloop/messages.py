"""What a prompt and a reply are made of, in no provider's format."""

import base64
import copy
import mimetypes
import re
from collections.abc import Collection, Hashable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import msgspec

from plainloop._util.json_repair import parse_json
from plainloop._util.text import Size, measure
from plainloop.errors import SetupError

Json = dict[str, Any]
Finish = Literal["stop", "length", "refused"]

MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
MAX_MEDIA_BYTES = 32_000_000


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

    def copy(self) -> Self:
        """For a user's code, so that whatever it does to the arguments cannot change what runs."""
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
    source: str = ""  # goal, history, memory, model, result, runtime or summary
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


def with_distinct_ids(calls: list[Call], taken: Collection[str]) -> tuple[Call, ...]:
    """Providers repeat and omit ids. Theirs is kept only if it is plain and new."""
    found: dict[str, Call] = {}
    number = len(taken)
    for call in calls:
        while call.id in taken or call.id in found or not _PLAIN_ID.fullmatch(call.id):
            number += 1
            call = call.replace(id=f"call_{number}")
        found[call.id] = call
    return tuple(found.values())


def parsed(call: Call) -> Call:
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
