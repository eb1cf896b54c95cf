"""The model seam. Anything with the two methods of `ChatModel` can drive an agent."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import msgspec

from plainloop.messages import (
    Call,
    Finish,
    Json,
    Message,
    ModelInfo,
    Reasoning,
    ToolSpec,
    Usage,
    Value,
)

OnText = Callable[[str], None]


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


class Reply(Value, frozen=True):
    text: str = ""
    calls: tuple[Call, ...] = ()
    finish: Finish = "stop"
    usage: Usage | None = None  # None if the provider did not report it
    reasoning: Reasoning | None = None


@runtime_checkable
class ChatModel(Protocol):
    """A model. It may also have `fallback`, another model, and `async def aclose()`."""

    async def prepare(self) -> ModelInfo:
        """Get ready, or raise SetupError. Called before every request, so keep it cheap."""

    async def complete(self, request: Request, on_text: OnText | None) -> Reply:
        """Make one attempt, or raise ModelError. If `on_text` is given, stream text to it."""


def with_fallbacks(model: ChatModel | None) -> Iterator[ChatModel]:
    while model:
        yield model
        model = getattr(model, "fallback", None)
