"""`Model`: from a string such as "deepseek:deepseek-chat" to something that answers requests."""

import re
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec

from plainloop._util.redaction import conceal
from plainloop.errors import ModelError, SetupError
from plainloop.messages import Json, ModelInfo, Rate, Reply, Request
from plainloop.models import markup, prompted
from plainloop.models.providers import MCT, split_name
from plainloop.protocols import ChatModel, OnText

if TYPE_CHECKING:
    from plainloop.models.endpoint import Endpoint
    from plainloop.models.wire import Wire

ToolMode = Literal["auto", "native", "prompted"]
_Size = Annotated[int, msgspec.Meta(gt=0)]
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Seconds = Annotated[float, msgspec.Meta(gt=0)]

# The ceilings and the loop rest on these, so they are the runtime's to set.
_RESERVED = {"max_tokens", "max_completion_tokens", "max_output_tokens", "n", "stream"}
_RESERVED |= {"model", "messages", "input", "tools", "system", "instructions"}
_RESERVED |= {"previous_response_id", "conversation", "background"}
_NO_TOOL_SUPPORT = re.compile(
    r"not support(s|ed)? (tool|function)|(tools?|function call\w*) (is|are) not supported"
    r"|enable-auto-tool-choice|requires --jinja|no endpoints found that support tool",
    re.IGNORECASE,
)
_STALE_STATE = re.compile(r"different conversation|invalid .?signature|encrypted.content", re.I)
# What no table can know, such as the model behind a deployment's name, a refusal tells us.
_PROVIDER_OVERRIDES: dict[str, Json] = {
    r"tools with reasoning_effort are not supported": {"wire": "responses"},
    r"use .?max_completion_tokens": {"cap": MCT},
    r"response_format|text\.format|output_config\.format|json.schema|grammar": {"json_mode": ""},
    r"stream_options": {"stream_usage": False},
    r"(?=.*(temperature|top_[pk])).*(support|deprecated|only \S+ is allowed)": {"sampling": False},
}


class Model:
    """A model at a provider, at any Chat Completions endpoint, or embedded on this machine.

    Args:
        name: "provider:model", "local", "local:<file or repo>", or a bare name with `base_url`.
        price: (input, output) in US dollars per million tokens; cache reads may follow.
        timeout: The total seconds for one attempt, however much the server sends meanwhile.
        tool_mode: "prompted" describes the tools in text, for models without function calling.
        fallback: The model to go on with when this one fails for good.
        request_options: Added to each request's body, such as temperature=0.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        price: tuple[float, ...] | None = None,
        context_window: int | None = None,
        max_output: int | None = None,
        timeout: float = 300,
        retries: int = 3,
        tool_mode: ToolMode = "auto",
        fallback: "str | ChatModel | None" = None,
        **request_options: Any,
    ) -> None:
        self.name, self.base_url, self.api_key = name, base_url, api_key
        self.timeout, self.retries, self.options = timeout, retries, request_options
        self.fallback = Model(fallback) if isinstance(fallback, str) else fallback
        self._rates = None if price is None else (_rate(price),)
        self._window, self._max_output, self._tool_mode = context_window, max_output, tool_mode
        self._check()
        self._wire: Wire | None = None
        self._info, self._info_expires = ModelInfo(name), 0.0

        self.embedded: ChatModel | None = None
        prefix, _, rest = name.partition(":")
        if prefix.lower() == "local" and not base_url:
            from plainloop.models.local.model import LocalModel

            self.embedded = LocalModel(
                rest,
                context_window=context_window,
                max_output=max_output,
                tool_mode=tool_mode,
                timeout=timeout,
                options=self.options,
            )
        else:
            split_name(name, base_url)

    def __repr__(self) -> str:
        return f"Model({self.name!r})"

    async def prepare(self) -> ModelInfo:
        if self.embedded:
            info = await self.embedded.prepare()
            return info.replace(rates=self._rates) if self._rates else info
        if time.time() >= self._info_expires:
            if not self._wire:
                from plainloop.models.endpoint import resolve  # with the HTTP client, so late

                conceal((self.api_key or "").strip(), self)  # it may have been set since
                self._connect(resolve(self.name, self.base_url, self.api_key))
            # Prices that vary by the time of day change on the minute.
            self._info, self._info_expires = self._describe(), time.time() // 60 * 60 + 60
        return self._info

    async def complete(self, request: Request, on_text: OnText | None) -> Reply:
        if self.embedded:
            return await self.embedded.complete(request, on_text)
        in_text = (await self.prepare()).prompted and bool(request.tools)
        text = markup.TextFilter(on_text, anywhere=in_text) if on_text else None
        wire = self._wire
        assert wire
        sent = request
        if in_text:  # an answer's schema would leave no room for a call
            sent = prompted.rewrite(request).replace(output_schema=None)
        elif request.output_schema and not wire.provider.json_with_tools and _is_mending(request):
            bare = request.replace(tools=(), cache={})
            sent = bare if wire.output_format(bare) else request
        try:
            reply = await wire.complete(sent, text.feed if text else None)
        except ModelError as error:
            if not error.billed and self._adapt(wire, request, error, in_text=in_text):
                raise ModelError(str(error), "transient", retry_after=0) from None
            raise
        if text:
            text.flush()
        return markup.lift_calls(reply, anywhere=in_text)

    async def aclose(self) -> None:
        if connections := sys.modules.get("plainloop.models.connections"):
            await connections.close_idle()

    def _check(self) -> None:
        _expect("The model's name", self.name, str, 'text, such as "deepseek:deepseek-chat"')
        _expect("base_url", self.base_url, str | None, "text")
        _expect("api_key", self.api_key, str | None, "text")
        _expect("context_window", self._window, _Size | None, "a whole number above 0")
        _expect("max_output", self._max_output, _Size | None, "a whole number above 0")
        _expect("timeout", self.timeout, _Seconds | None, "a number of seconds above 0")
        _expect("retries", self.retries, _Count, "a whole number, 0 or more")
        _expect("tool_mode", self._tool_mode, ToolMode, '"auto", "native" or "prompted"')
        if self.fallback is not None and not isinstance(self.fallback, ChatModel):
            raise SetupError("fallback must be one model; give that one a fallback for a third.")

        extra_body = self.options.pop("extra_body", None) or {}  # as OpenAI's client takes it
        _expect("extra_body", extra_body, Json, "a dict")
        self.options = options = self.options | extra_body
        _expect("extra_headers", options.get("extra_headers"), dict[str, str] | None, "all text")
        for secret in (self.api_key or "", *(options.get("extra_headers") or {}).values()):
            conceal(secret.strip(), self)
        _expect("cache_control", options.get("cache_control"), Json | None, "a dict")
        if taken := _RESERVED & {*options}:
            raise SetupError(
                f"plainloop sets {taken.pop()} itself; to cap replies, pass max_output=."
            )
        try:
            msgspec.json.encode(options)
        except TypeError as error:
            raise SetupError(f"Request options must be JSON ({error}).") from None

    def _connect(self, endpoint: "Endpoint") -> None:
        from plainloop.models.anthropic import MessagesWire
        from plainloop.models.chat import ChatWire
        from plainloop.models.responses import ResponsesWire

        wires: Json = {"chat": ChatWire, "responses": ResponsesWire, "messages": MessagesWire}
        self._wire = wires[endpoint.provider.wire](endpoint, self.timeout, self.options)

    def _adapt(self, wire: "Wire", request: Request, error: ModelError, *, in_text: bool) -> bool:
        """Change what we send, if the refusal says how. Whether another attempt is worth it."""
        said = str(error)
        for pattern, changes in _PROVIDER_OVERRIDES.items():
            row = wire.provider._replace(**changes)
            if error.kind == "fatal" and row != wire.provider and re.search(pattern, said, re.I):
                self._connect(wire.endpoint._replace(provider=row))
                return True
        if _STALE_STATE.search(said) and any(map(wire.own_reasoning, request.messages)):
            wire.forget_reasoning(request)
            return True
        if self._tool_mode == "auto" and not in_text and _NO_TOOL_SUPPORT.search(said):
            self._info = self._info.replace(prompted=True, overhead=prompted.overhead())
            return True
        return False

    def _describe(self) -> ModelInfo:
        from plainloop.models import prices

        wire, in_text = self._wire, self._tool_mode == "prompted" or self._info.prompted
        assert wire
        return ModelInfo(
            self.name,
            prices.rates(wire, self._rates),
            self._window or wire.provider.context_window,
            self._max_output or wire.provider.max_output + wire.thinking_budget,
            self.retries,
            in_text,
            prompted.overhead() if in_text else 0,
        )


def _is_mending(request: Request) -> bool:
    """Whether the model has tried to answer in JSON and failed, and so can do without tools."""
    match request.messages[-2:]:
        case [answer, note]:
            return note.source == "runtime" and "schema" in note.text and "{" in answer.text
    return False


def _expect(what: str, value: object, kind: Any, wanted: str) -> None:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise SetupError(f"{what} must be {wanted}.") from None


def _rate(price: tuple[float, ...]) -> Rate:
    try:
        if 2 <= len(price) <= 4 and all(0 <= part < 1e9 for part in price):
            return Rate(*map(float, price))  # type: ignore[arg-type]
    except TypeError:
        pass
    raise SetupError(
        f"price must be (input, output) in US dollars per million tokens, not {price!r}."
    )
