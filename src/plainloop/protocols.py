"""The model seam. Anything with the two methods of `ChatModel` can drive an agent."""

from collections.abc import Callable, Iterator
from typing import Protocol, runtime_checkable

from plainloop.messages import ModelInfo, Reply, Request

OnText = Callable[[str], None]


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
