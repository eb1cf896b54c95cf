"""The /embeddings format."""

import asyncio

import msgspec

from plainloop.errors import ModelError
from plainloop.models.endpoint import resolve
from plainloop.models.http import HttpClient
from plainloop.models.model import Model

# Words can answer meanwhile, so a recall sits through no long wait.
TIMEOUT = 30
RETRIES = 2
LONGEST_PAUSE = 5


class _Item(msgspec.Struct):
    embedding: list[float]
    index: int = 0


class _Answer(msgspec.Struct):
    data: list[_Item]


async def embed(model: Model, texts: list[str]) -> list[list[float]]:
    at = resolve(model.name, model.base_url, model.api_key)
    url = at.url.with_path(f"{at.url.path.rstrip('/')}/embeddings", keep_query=True)
    options = {"model": at.model, "encoding_format": "float", **model.options}
    headers = at.headers | (options.pop("extra_headers", None) or {})
    address = HttpClient(url, headers, min(model.timeout or TIMEOUT, TIMEOUT))
    size = 256 if url.host == "api.openai.com" else 10  # DashScope refuses 11
    vectors = []
    for start in range(0, len(texts), size):
        body = msgspec.json.encode(options | {"input": texts[start : start + size]})
        answer = await _post(address, body, min(model.retries, RETRIES))
        items = msgspec.json.decode(answer, type=_Answer).data
        vectors += [item.embedding for item in sorted(items, key=lambda item: item.index)]
    return vectors


async def _post(address: HttpClient, body: bytes, retries: int) -> bytes:
    attempt = 0
    while True:
        try:
            return await address.post(body, lambda event: None) or b""
        except ModelError as error:
            pause = error.retry_after or 0.25 * 2**attempt
            passing = error.kind == "transient" and not error.billed and pause <= LONGEST_PAUSE
            if (attempt := attempt + 1) > retries or not passing:
                raise
        await asyncio.sleep(pause)
