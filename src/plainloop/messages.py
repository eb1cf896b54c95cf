"""What a prompt and a reply are made of, in no provider's format."""

import base64
import copy
import mimetypes
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import msgspec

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
