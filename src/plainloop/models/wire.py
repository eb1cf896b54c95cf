"""What every wire format has in common: one request out, and one reply back, streamed or not."""

from abc import ABC, abstractmethod
from typing import ClassVar

import msgspec
from yarl import URL

from plainloop.errors import ModelError
from plainloop.messages import Json, Message
from plainloop.models.http import Address
from plainloop.models.providers import Provider
from plainloop.protocol import OnText, Reply, Request


class Reader(ABC):
    """Puts one reply together. Each method may raise ModelError."""

    @abstractmethod
    def event(self, data: bytes) -> None:
        """Take one event of a stream."""

    @abstractmethod
    def body(self, data: bytes) -> None:
        """Take a whole response."""

    @abstractmethod
    def reply(self) -> Reply | None:
        """None if the stream stopped before its end."""


class Wire(ABC):
    """One model at one endpoint."""

    path: ClassVar[str]

    def __init__(
        self,
        provider: Provider,
        base_url: URL,
        model: str,
        key: str | None,
        timeout: float,
        options: Json,
    ) -> None:
        self.provider, self.model, self.options = provider, model, dict(options)
        self.origin = f"{base_url.with_user(None).with_query(None)} {model}"  # see Reasoning
        path = base_url.path.rstrip("/").removesuffix(self.path) + self.path
        headers = self.headers(key) | self.options.pop("extra_headers", {})
        self.options |= self.options.pop("extra_body", {})
        self._address = Address(
            base_url.with_path(path).with_query(base_url.query), headers, timeout
        )

    def headers(self, key: str | None) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"} if key else {}

    @abstractmethod
    def encode(self, request: Request, stream: bool) -> bytes: ...

    @abstractmethod
    def reader(self, on_text: OnText | None) -> Reader: ...

    async def complete(self, request: Request, on_text: OnText | None) -> Reply:
        reader = self.reader(on_text)
        try:
            body = await self._address.post(self.encode(request, on_text is not None), reader.event)
            if body is not None:
                reader.body(body)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            problem = f"The reply is not in the expected format ({error}): check base_url."
            raise ModelError(problem, "transient", billed=True) from None
        if (reply := reader.reply()) is None:
            raise ModelError("The reply stopped before its end.", "transient", billed=True)
        return reply

    def own_reasoning(self, message: Message) -> Json | None:
        """A message's reasoning state, if this endpoint made it."""
        reasoning = message.reasoning
        return reasoning.data if reasoning and reasoning.origin == self.origin else None


def raw(value: object) -> msgspec.Raw:
    """Encoded now, and copied as it is into each later request."""
    return msgspec.Raw(msgspec.json.encode(value))
