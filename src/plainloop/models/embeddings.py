"""The /embeddings format."""

import asyncio
import functools

import msgspec

from plainloop._util.http import ErrorResponse, HttpClient
from plainloop._util.text import measure
from plainloop.errors import ModelError
from plainloop.events import Requested
from plainloop.messages import Usage
from plainloop.models.errors import explain
from plainloop.models.formats.endpoint import Endpoint
from plainloop.models.keys import fetch_key
from plainloop.models.model import Model
from plainloop.models.providers import key_headers, resolve
from plainloop.protocols import payer

# Words can answer meanwhile, so a recall sits through no long wait.
TIMEOUT = 30
RETRIES = 2
LONGEST_PAUSE = 5
MARKER_TOKENS = 8  # that a model may put around each text


class _Item(msgspec.Struct):
    embedding: list[float]
    index: int = 0


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    total_tokens: int | None = None


class _Answer(msgspec.Struct):
    data: list[_Item]
    usage: _Usage | None = None


async def embed(model: Model, texts: list[str]) -> list[list[float]]:
    """Return a vector for each text, or raise ModelError. Inside a run, that run pays."""
    endpoint = resolve(model.name, model.base_url, model.api_key)
    url = endpoint.url.with_path(f"{endpoint.url.path.rstrip('/')}/embeddings", keep_query=True)
    options = {"model": endpoint.model, **model.options}
    headers = options.pop("extra_headers", None) or {}
    client = HttpClient(url, headers, min(model.timeout or TIMEOUT, TIMEOUT))
    size = 256 if url.host == "api.openai.com" else 10  # DashScope refuses 11
    vectors = []
    for start in range(0, len(texts), size):
        batch = texts[start : start + size]
        body = msgspec.json.encode(options | {"input": batch})
        send = functools.partial(_send, client, body, model, endpoint)
        if pay := payer.get():
            bound = sum(measure(text).bound + MARKER_TOKENS for text in batch)
            wanted = Requested(bound, 0, None, model=await model.prepare())
            items = await pay("embedding", wanted, send)
        else:
            items, _ = await send()
        vectors += [item.embedding for item in sorted(items, key=lambda item: item.index)]
    return vectors


async def _send(
    client: HttpClient, body: bytes, model: Model, endpoint: Endpoint, _: Requested | None = None
) -> tuple[list[_Item], Usage | None]:
    posted = await _post_with_retries(client, body, model, endpoint)
    answer = msgspec.json.decode(posted, type=_Answer)
    tokens = answer.usage and (answer.usage.prompt_tokens or answer.usage.total_tokens)
    return answer.data, Usage(tokens, 0) if tokens else None


async def _post_with_retries(
    client: HttpClient, body: bytes, model: Model, endpoint: Endpoint
) -> bytes:
    attempt = 0
    while True:
        key = await fetch_key(model.api_key) if callable(model.api_key) else None
        credentials = key_headers(endpoint.provider, key.text if key else endpoint.key)
        try:
            return await client.post(body, lambda event: None, credentials) or b""
        except ModelError as failure:
            error = explain(failure) if isinstance(failure, ErrorResponse) else failure
        pause = error.retry_after or 0.25 * 2**attempt
        passing = error.kind == "transient" and not error.billed and pause <= LONGEST_PAUSE
        attempt += 1
        if attempt > min(model.retries, RETRIES) or not passing:
            raise error
        await asyncio.sleep(pause)
