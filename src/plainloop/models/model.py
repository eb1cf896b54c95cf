"""`Model`: from a string such as "deepseek:deepseek-chat" to something that answers requests."""

import functools
import re
import sys
import time
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from plainloop.errors import ModelError, SetupError
from plainloop.messages import Json, ModelInfo, Rate, ToolSpec
from plainloop.models import markup, prompted
from plainloop.models.providers import MCT, split_name
from plainloop.protocol import ChatModel, OnText, Reply, Request
from plainloop.redaction import conceal
from plainloop.text import measure

if TYPE_CHECKING:
    from plainloop.models.endpoint import Endpoint
    from plainloop.models.wire import Wire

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
_LESSONS: dict[str, Json] = {
    r"tools with reasoning_effort are not supported": {"wire": "responses"},
    r"use .?max_completion_tokens": {"cap": MCT},
    r"response_format|text\.format|output_config\.format|json.schema|grammar": {"json_mode": ""},
    r"stream_options": {"stream_usage": False},
    r"(?=.*(temperature|top_[pk])).*(support|deprecated|only \S+ is allowed)": {"sampling": False},
}


class Model:
    """A model at a provider, at any Chat Completions endpoint, or embedded in this process.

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
        tool_mode: Literal["auto", "native", "prompted"] = "auto",
        fallback: "str | ChatModel | None" = None,
        **request_options: Any,
    ) -> None:
        prefix, _, rest = name.partition(":")
        self.name, self.base_url, self._api_key = name, base_url, api_key
        self.fallback = Model(fallback) if isinstance(fallback, str) else fallback
        self._rates = None if price is None else (_rate(price),)
        self._window, self._max_output, self._timeout = context_window, max_output, timeout
        self._retries, self._tool_mode = retries, tool_mode
        extra_body = request_options.pop("extra_body", None) or {}  # as OpenAI's client takes it
        self._options = request_options = request_options | extra_body
        self._endpoint: Endpoint
        self._wire: Wire | None = None
        self._info, self._info_expires = ModelInfo(name), 0.0

        self.embedded: ChatModel | None = None
        if prefix.lower() == "local" and not base_url:
            from plainloop.models.local import LocalModel

            self.embedded = LocalModel(
                rest,
                context_window=context_window,
                max_output=max_output,
                tool_mode=tool_mode,
                timeout=timeout,
                options=request_options,
            )
        self._check()

    def __repr__(self) -> str:
        return f"Model({self.name!r})"

    async def prepare(self) -> ModelInfo:
        if self.embedded:
            info = await self.embedded.prepare()
            return info.replace(rates=self._rates) if self._rates else info
        if time.time() >= self._info_expires:
            if not self._wire:
                from plainloop.models.endpoint import resolve  # with the HTTP client, so late

                self._connect(resolve(self.name, self.base_url, self._api_key))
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
        if http := sys.modules.get("plainloop.models.http"):
            await http.close_idle()

    def _check(self) -> None:
        if not self.embedded:
            split_name(self.name, self.base_url)
        if self._tool_mode not in ("auto", "native", "prompted"):
            raise SetupError('tool_mode must be "auto", "native" or "prompted".')
        sizes = (self._window, self._max_output, self._timeout)
        if any(size is not None and size <= 0 for size in sizes) or self._retries < 0:
            raise SetupError(
                "context_window, max_output and timeout must be above 0, retries 0 or more."
            )
        if taken := _RESERVED & {*self._options}:
            raise SetupError(
                f"plainloop sets {taken.pop()} itself; to cap replies, pass max_output=."
            )
        try:
            msgspec.json.encode(self._options)
            msgspec.convert(self._options.get("extra_headers") or {}, dict[str, str])
        except (TypeError, msgspec.ValidationError) as error:
            raise SetupError(f"Request options must be JSON, and headers text ({error}).") from None

    def _connect(self, endpoint: "Endpoint") -> None:
        from plainloop.models.anthropic import MessagesWire
        from plainloop.models.chat import ChatWire
        from plainloop.models.responses import ResponsesWire

        for secret in (self._options.get("extra_headers") or {}).values():
            conceal(secret)
        wires: Json = {"chat": ChatWire, "responses": ResponsesWire, "messages": MessagesWire}
        self._wire = wires[endpoint.provider.wire](*endpoint, self._timeout, self._options)
        self._endpoint = endpoint

    def _adapt(self, wire: "Wire", request: Request, error: ModelError, *, in_text: bool) -> bool:
        """Change what we send, if the refusal says how. Whether another attempt is worth it."""
        said = str(error)
        for pattern, changes in _LESSONS.items() if error.kind == "fatal" else ():
            if (
                re.search(pattern, said, re.I)
                and wire.provider._replace(**changes) != wire.provider
            ):
                row = self._endpoint.provider._replace(**changes)
                self._connect(self._endpoint._replace(provider=row))
                return True
        if _STALE_STATE.search(said) and any(map(wire.own_reasoning, request.messages)):
            wire.forget_reasoning(request)
            return True
        if self._tool_mode == "auto" and not in_text and _NO_TOOL_SUPPORT.search(said):
            self._info = self._info.replace(prompted=True, overhead=_prompted_overhead())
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
            self._retries,
            in_text,
            _prompted_overhead() if in_text else 0,
        )


def _is_mending(request: Request) -> bool:
    """Whether the model has tried to answer in JSON and failed, and so can do without tools."""
    match request.messages[-2:]:
        case [answer, note]:
            return note.source == "runtime" and "schema" in note.text and "{" in answer.text
    return False


@functools.cache
def _prompted_overhead() -> int:
    """Twice our estimate of the words that present the tools."""
    bare = Request("", (), (ToolSpec("tool", "", {}),), parallel=False)
    return 2 * measure(prompted.rewrite(bare).instructions).tokens


def _rate(price: tuple[float, ...]) -> Rate:
    try:
        if 2 <= len(price) <= 4 and all(0 <= part < 1e9 for part in price):
            return Rate(*map(float, price))  # type: ignore[arg-type]
    except TypeError:
        pass
    raise SetupError(
        f"price must be (input, output) in US dollars per million tokens, not {price!r}."
    )
