"""`Model`: from a string such as "deepseek:deepseek-chat" to something that answers requests."""

import functools
import os
import re
import sys
import time
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from plainloop.errors import ModelError, SetupError
from plainloop.messages import ModelInfo, Rate, ToolSpec
from plainloop.models import markup, prices, prompted
from plainloop.models.providers import COMPATIBLE, PROVIDERS
from plainloop.protocol import ChatModel, OnText, Reply, Request
from plainloop.redaction import conceal
from plainloop.text import measure

if TYPE_CHECKING:
    from plainloop.models.wire import Wire

# The ceilings and the loop rest on these, so they are the runtime's to set.
_RESERVED = {"max_tokens", "max_completion_tokens", "max_output_tokens", "n", "stream"}
_RESERVED |= {"model", "messages", "input", "tools"}
_NO_TOOL_SUPPORT = re.compile(
    r"not support(s|ed)? (tool|function)|(tools?|function call\w*) (is|are) not supported"
    r"|enable-auto-tool-choice|requires --jinja|no endpoints found that support tool",
    re.IGNORECASE,
)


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
        prefix, colon, rest = name.partition(":")
        self.name, self.base_url, self._api_key = name, base_url, api_key
        self.fallback = Model(fallback) if isinstance(fallback, str) else fallback
        self._prefix = prefix.lower() if colon and prefix.lower() in PROVIDERS else ""
        self._model = rest if self._prefix else name
        self._provider = PROVIDERS.get(self._prefix, COMPATIBLE)
        self._rates = None if price is None else (_rate(price),)
        self._window, self._max_output, self._timeout = context_window, max_output, timeout
        self._retries, self._tool_mode, self._options = retries, tool_mode, request_options
        self._wire: Wire | None = None
        self._info, self._info_expires = ModelInfo(name), 0.0

        self._embedded: ChatModel | None = None
        if prefix.lower() == "local" and not base_url:
            from plainloop.models.local import LocalModel

            self._embedded = LocalModel(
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
        if self._embedded:
            info = await self._embedded.prepare()
            return info.replace(rates=self._rates) if self._rates else info
        if time.time() >= self._info_expires:
            self._wire = self._wire or self._connect()
            # Prices that vary by the time of day change on the minute.
            self._info, self._info_expires = self._describe(), time.time() // 60 * 60 + 60
        return self._info

    async def complete(self, request: Request, on_text: OnText | None) -> Reply:
        if self._embedded:
            return await self._embedded.complete(request, on_text)
        in_text = (await self.prepare()).prompted and bool(request.tools)
        text = markup.TextFilter(on_text, anywhere=in_text) if on_text else None
        assert self._wire
        try:
            sent = prompted.rewrite(request) if in_text else request
            reply = await self._wire.complete(sent, text.feed if text else None)
        except ModelError as error:
            if self._tool_mode == "auto" and not in_text and _NO_TOOL_SUPPORT.search(str(error)):
                self._info = self._info.replace(prompted=True, overhead=_prompted_overhead())
                raise ModelError(str(error), "transient", retry_after=0) from None
            raise
        if text:
            text.flush()
        return markup.lift_calls(reply, anywhere=in_text)

    async def aclose(self) -> None:
        if http := sys.modules.get("plainloop.models.http"):
            await http.close_idle()

    def _check(self) -> None:
        if not (self._embedded or (self._model and (self._prefix or self.base_url))):
            raise SetupError(
                f'There is no model {self.name!r}: write "provider:model" with one of '
                f'{", ".join(PROVIDERS)}, or "local", or pass base_url=.'
            )
        if self._tool_mode not in ("auto", "native", "prompted"):
            raise SetupError('tool_mode must be "auto", "native" or "prompted".')
        sizes = (self._window, self._max_output, self._timeout)
        if any(size is not None and size <= 0 for size in sizes) or self._retries < 0:
            raise SetupError(
                "context_window, max_output and timeout must be above 0, retries 0 or more."
            )
        if taken := _RESERVED & {*self._options, *self._options.get("extra_body", ())}:
            raise SetupError(
                f"plainloop sets {taken.pop()} itself; to cap replies, pass max_output=."
            )
        try:
            msgspec.json.encode(self._options)
        except TypeError as error:
            raise SetupError(f"Request options must be JSON values ({error}).") from None

    def _connect(self) -> "Wire":
        from yarl import URL

        from plainloop.models.chat import ChatWire

        try:
            url = URL(self.base_url or self._provider.base_url)
        except ValueError:
            url = URL()
        if url.scheme not in ("http", "https") or not url.host:
            raise SetupError(f"The base_url of {self.name} must start with http:// or https://.")
        own = URL(self._provider.base_url)
        at_home = url.scheme == own.scheme and url.host in (own.host, *self._provider.other_hosts)
        key = self._key(at_home)
        for secret in (key, url.password, *self._options.get("extra_headers", {}).values()):
            conceal(secret or "")
        return ChatWire(self._provider, url, self._model, key, self._timeout, self._options)

    def _key(self, at_home: bool) -> str | None:
        """A key from the environment goes only to its own provider's address."""
        variables = self._provider.key_variables if at_home else ()
        key = (self._api_key or next(filter(None, map(os.environ.get, variables)), "")).strip()
        if variables and not key:
            raise SetupError(f"{self.name} needs a key: set {variables[0]}, or pass api_key=.")
        if not (key.isascii() and key.isprintable()):
            raise SetupError(f"The key for {self.name} holds a stray character: copy it again.")
        return key or None

    def _describe(self) -> ModelInfo:
        provider, listing = self._provider, prices.Listing()
        if not (self._rates and self._window):
            listing = prices.look_up(self._prefix, provider.price_list, self._model)
        in_text = self._tool_mode == "prompted" or self._info.prompted
        return ModelInfo(
            self.name,
            self._rates or listing.rates or ((Rate(0, 0),) if provider.free else ()),
            self._window or listing.context_window or provider.context_window,
            self._max_output or 8192,
            self._retries,
            in_text,
            _prompted_overhead() if in_text else 0,
        )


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
