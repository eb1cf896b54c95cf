"""`Model`: from a string such as "deepseek:deepseek-flash" to something that answers requests."""

import os
import re
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any, Literal
from urllib.parse import parse_qsl

import msgspec

from plainloop._util.json_repair import parse_json
from plainloop._util.redaction import conceal
from plainloop.errors import ModelError, SetupError
from plainloop.messages import Json, ModelInfo, Rate, Reply, Request
from plainloop.models import prices
from plainloop.models.formats import markup, prompted
from plainloop.models.formats.endpoint import Endpoint, Provider
from plainloop.models.keys import KeyFunction, fetch_key
from plainloop.models.providers import key_headers, resolve, split_name
from plainloop.protocols import ChatModel, OnText

# The formats and the errors bring the HTTP client, which is slow to import. So the methods below
# import them at the first request.
if TYPE_CHECKING:
    from plainloop.models.formats.base import Wire
    from plainloop.models.pacing import Pacer

ToolMode = Literal["auto", "native", "prompted"]
_Size = Annotated[int, msgspec.Meta(gt=0)]
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Seconds = Annotated[float, msgspec.Meta(gt=0)]

DEFAULT_CAP = 8192
THINKING_CAP = 32_768
ASSUMED_OUTPUT_LIMIT = 131_072  # if it is too high, a refusal corrects it
# A request reserves its whole cap, so a dear model gets half, and more only when it needs it.
DEAR_OUTPUT_RATE = 10

# The ceilings and the loop rest on these, so they are the runtime's to set.
_RESERVED = {"max_tokens", "max_completion_tokens", "max_output_tokens", "n", "stream"}
_RESERVED |= {"model", "messages", "input", "tools", "system", "instructions"}
_RESERVED |= {"previous_response_id", "conversation", "background"}

_SECRET_NAME = re.compile(r"auth|key|token|secret|sig|code", re.IGNORECASE)

_pacers: "dict[object, Pacer]" = {}  # of the endpoints that have lately refused a request


class Model:
    """A model at a provider, at any Chat Completions endpoint, or embedded on this machine.

    Args:
        name: "provider:model", "local", "local:<file or repo>", or a bare name with `base_url`.
        api_key: The key, or a function that returns it and is called before each request.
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
        api_key: str | KeyFunction | None = None,
        price: tuple[float, ...] | None = None,
        context_window: int | None = None,
        max_output: int | None = None,
        timeout: float = 300,
        retries: int = 3,
        tool_mode: ToolMode = "auto",
        fallback: "str | ChatModel | None" = None,
        **request_options: Any,
    ) -> None:
        self.name = name
        self.base_url = base_url
        self.api_key = api_key
        self.timeout = timeout
        self.retries = retries
        self.options = request_options
        self.fallback = Model(fallback) if isinstance(fallback, str) else fallback
        self._rate = None if price is None else _read_price(price)
        self._window = context_window
        self._max_output = max_output
        self._tool_mode = tool_mode
        self._validate()
        self._conceal_secrets()

        self._endpoint: Endpoint | None = None
        self._wires: dict[frozenset[tuple[str, Any]], Wire] = {}  # by what a refusal has changed
        self._info = ModelInfo(name)
        self._info_expires = 0.0

        self.embedded: ChatModel | None = None
        prefix, _, rest = name.partition(":")
        if prefix.lower() == "local" and not base_url:
            from plainloop.models.local.model import LocalModel

            self.embedded = LocalModel(
                rest,
                connect=Model,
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
        """Return the model's prices and limits, or raise SetupError. This makes no request."""
        if self.embedded:
            info = await self.embedded.prepare()
            return info.replace(rates=(self._rate,)) if self._rate else info
        if time.time() >= self._info_expires:
            self._info = self._describe()
            self._info_expires = time.time() // 60 * 60 + 60  # some prices change on the minute
        return self._info

    async def complete(self, request: Request, on_text: OnText | None) -> Reply:
        """Make one attempt, or raise ModelError. A refusal changes nothing in this object."""
        sent_at = time.monotonic()
        try:
            if self.embedded:
                return await self.embedded.complete(request, on_text)
            if "stale_reasoning" in request.learned:
                request = _without_stale_reasoning(request)
            return await self._complete_hosted(request, on_text)
        except ModelError as error:
            failure = self._diagnose(error, request)
            if failure.rate_limited and not self.embedded:
                self._slow_down(sent_at)
            raise failure from None

    @property
    def pacer(self) -> "Pacer | None":
        """Return the queue for this model's endpoint, if a rate limit has been met there lately."""
        if not (_pacers and self._endpoint):
            return None
        for key, pacer in _pacers.copy().items():
            if pacer.is_outdated:
                _pacers.pop(key, None)
        return _pacers.get(self._rate_limit_key())

    async def aclose(self) -> None:
        """Close this event loop's idle connections."""
        if http := sys.modules.get("plainloop._util.http"):
            await http.close_idle()

    async def _complete_hosted(self, request: Request, on_text: OnText | None) -> Reply:
        wire = self._wire_for(request.learned)
        in_text = self._is_prompted(request)
        sent = request
        if in_text:  # an answer's schema would leave no room for a call
            sent = request.replace(messages=wire.fit_media(request.messages))
            sent = prompted.rewrite(sent).replace(output_schema=None)
        elif _is_correcting_json(request) and not wire.provider.json_with_tools:
            bare = request.replace(tools=(), cache={})
            sent = bare if wire.output_format(bare) else request

        stream = markup.TextFilter(on_text, wire.provider.think_tag) if on_text else None
        received = await self._send(wire, sent, stream.feed if stream else None)
        reply = received
        is_suspect = reply.text and any(find(reply.text) for find in markup.SIGNS_OF_CALL)
        if is_suspect and not _is_typed_answer(reply, request):
            from plainloop.models.formats.leaks import lift_calls  # slow to import

            reply = lift_calls(reply, request.tools, anywhere=in_text)
        if stream:
            stream.flush(had_calls=reply is not received)
        return reply

    async def _send(self, wire: "Wire", request: Request, on_text: OnText | None) -> Reply:
        if not callable(self.api_key):
            credentials = key_headers(wire.provider, self._resolved().key)
            return await wire.complete(request, on_text, credentials)

        from plainloop._util.http import ErrorResponse

        key = await fetch_key(self.api_key)
        try:
            return await wire.complete(request, on_text, key_headers(wire.provider, key.text))
        except ErrorResponse as response:
            # A token may expire on its way, and then the function has a newer one.
            newer = await fetch_key(self.api_key) if response.status in (401, 403) else key
            if newer.text == key.text:
                raise
        return await wire.complete(request, on_text, key_headers(wire.provider, newer.text))

    def _slow_down(self, sent_at: float) -> None:
        from plainloop.models.pacing import Pacer

        pacer = self.pacer or _pacers.setdefault(self._rate_limit_key(), Pacer())
        pacer.slow_down(sent_at)

    def _rate_limit_key(self) -> object:
        """Name what a provider counts requests by. A forked child has a queue of its own."""
        endpoint = self._resolved()
        return endpoint.url, endpoint.model, hash(endpoint.key), os.getpid()

    def _diagnose(self, error: ModelError, request: Request) -> ModelError:
        from plainloop._util.http import ErrorResponse
        from plainloop.models import errors

        if not isinstance(error, ErrorResponse):
            return error
        if self.embedded:
            return errors.explain(error)
        if errors.names_unknown_model(error) and (notice := prices.retirement(self._resolved())):
            return ModelError(f"{errors.explain(error)} {notice}", blames_prompt=False)
        may_prompt = self._tool_mode == "auto" and bool(request.tools)
        return errors.diagnose(
            error, self._wire_for(request.learned), request, may_prompt=may_prompt
        )

    def _is_prompted(self, request: Request) -> bool:
        learned = self._tool_mode == "auto" and request.learned.get("prompted")
        return bool(request.tools and (self._tool_mode == "prompted" or learned))

    def _resolved(self) -> Endpoint:
        if not self._endpoint:
            self._conceal_secrets()  # the key may have been set since
            self._endpoint = resolve(self.name, self.base_url, self.api_key)
        return self._endpoint

    def _wire_for(self, learned: Json) -> "Wire":
        """Return the format for the provider's row, as refusals have changed it."""
        changes = {name: value for name, value in learned.items() if name in Provider._fields}
        key = frozenset(changes.items())
        if key not in self._wires:
            endpoint = self._resolved()
            provider = endpoint.provider._replace(**changes)
            wire_class = _wire_class(provider.wire)
            endpoint = endpoint._replace(provider=provider)
            self._wires[key] = wire_class(endpoint, self.timeout, self.options)
        return self._wires[key]

    def _rates(self, endpoint: Endpoint, options: Json, *, thinks: bool) -> tuple[Rate, ...]:
        """Return the given price or else the listed one, with what cache writes cost here."""
        given = self._rate
        found = (given,) if given else prices.listed_rates(endpoint, options, thinks=thinks)
        if options.get("cache_control", {}).get("ttl") == "1h":
            return tuple(r.replace(cache_write=max(r.cache_write or 0, r.input * 2)) for r in found)
        factor = endpoint.provider.cache_write
        if given and given.cache_write is None and factor != 1:
            return (given.replace(cache_write=given.input * factor),)
        return found

    def _describe(self) -> ModelInfo:
        endpoint, wire = self._resolved(), self._wire_for({})
        provider = endpoint.provider
        rates = self._rates(endpoint, wire.options, thinks=wire.thinks)
        assumed_rates = (prices.ASSUMED_RATE,) if provider.paid and not rates else ()
        window = self._window or provider.context_window
        if not (window or self._rate):  # with a price given, the price table is not loaded
            window = prices.listed_window(endpoint)
        output_limit = provider.output_limit
        if provider.obeys_cap:  # a cap that the user has set is never raised
            output_limit = self._max_output or output_limit or ASSUMED_OUTPUT_LIMIT
        in_text = self._tool_mode == "prompted"
        return ModelInfo(
            self.name,
            rates,
            context_window=window,
            max_output=self._max_output or _default_cap(wire, rates or assumed_rates),
            retries=self.retries,
            prompted=in_text,
            overhead=prompted.overhead() if in_text else 0,
            assumed_rates=assumed_rates,
            output_limit=output_limit,
            obeys_cap=provider.obeys_cap,
        )

    def _validate(self) -> None:
        _expect("The model's name", self.name, str, 'text, such as "deepseek:deepseek-flash"')
        _expect("base_url", self.base_url, str | None, "text")
        if not callable(self.api_key):
            _expect("api_key", self.api_key, str | None, "text, or a function that returns it")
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
        _expect("cache_control", options.get("cache_control"), Json | None, "a dict")
        if taken := _RESERVED & {*options}:
            raise SetupError(
                f"plainloop sets {taken.pop()} itself; to cap replies, pass max_output=."
            )
        try:
            msgspec.json.encode(options)
        except TypeError as error:
            raise SetupError(f"Request options must be JSON ({error}).") from None

    def _conceal_secrets(self) -> None:
        headers = self.options.get("extra_headers") or {}
        # A server quotes a token without its scheme, such as "Bearer".
        tokens = [v.split()[-1] for k, v in headers.items() if _SECRET_NAME.search(k) and v.strip()]
        query = parse_qsl((self.base_url or "").partition("?")[2])
        tokens += [value for name, value in query if _SECRET_NAME.search(name)]
        for secret in (self.api_key, *headers.values(), *tokens):
            if isinstance(secret, str):
                conceal(secret.strip(), self)


def _wire_class(name: str) -> "type[Wire]":
    from plainloop.models.formats.anthropic import MessagesWire
    from plainloop.models.formats.chat import ChatWire
    from plainloop.models.formats.responses import ResponsesWire

    classes: dict[str, type[Wire]] = {
        "chat": ChatWire,
        "responses": ResponsesWire,
        "messages": MessagesWire,
    }
    return classes[name]


def _default_cap(wire: "Wire", rates: tuple[Rate, ...]) -> int:
    """Choose the tokens that one reply may take, with room to think if the model does."""
    options = wire.options
    asked_to_think = options.get("reasoning_effort", "none") != "none" or "thinking" in options
    cap = DEFAULT_CAP + wire.thinking_budget
    if not wire.thinking_budget and (wire.provider.reasons or wire.thinks or asked_to_think):
        is_dear = rates and rates[0].output > DEAR_OUTPUT_RATE
        cap = THINKING_CAP // 2 if is_dear else THINKING_CAP
    return min(cap, wire.provider.output_limit or cap)


def _is_correcting_json(request: Request) -> bool:
    """Tell whether the model has tried to answer in JSON and failed, and so needs no tools."""
    return request.correcting and any("{" in message.text for message in request.messages[-2:-1])


def _is_typed_answer(reply: Reply, request: Request) -> bool:
    """Tell whether a text is the JSON that was asked for, however like a call it looks."""
    if not request.output_schema:
        return False
    try:
        return _has_fields(parse_json(reply.text), request.output_schema)
    except ValueError:
        return False


def _has_fields(value: object, schema: Json) -> bool:
    """Tell whether an object, or each in a list, has only fields that the schema names."""
    choices = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    if any(isinstance(choice, dict) and _has_fields(value, choice) for choice in choices):
        return True
    if isinstance(value, list) and isinstance(items := schema.get("items"), dict):
        return all(_has_fields(item, items) for item in value)
    return isinstance(value, dict) and value.keys() <= schema.get("properties", {}).keys()


def _without_stale_reasoning(request: Request) -> Request:
    """Leave out the reasoning state that the provider has refused, and all state before it."""
    from plainloop.models.errors import reasoning_digest

    messages = list(request.messages)
    stale = False
    for index in reversed(range(len(messages))):
        if messages[index].reasoning:
            stale = stale or reasoning_digest(messages[index]) == request.learned["stale_reasoning"]
            if stale:
                messages[index] = messages[index].replace(reasoning=None)
    return request.replace(messages=messages)


def _expect(what: str, value: object, kind: Any, wanted: str) -> None:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise SetupError(f"{what} must be {wanted}.") from None


def _read_price(price: tuple[float, ...]) -> Rate:
    try:
        if 2 <= len(price) <= 4 and all(0 <= part < 1e9 for part in price):
            return Rate(*map(float, price))  # type: ignore[arg-type]
    except TypeError:
        pass
    raise SetupError(
        f"price must be (input, output) in US dollars per million tokens, not {price!r}."
    )
