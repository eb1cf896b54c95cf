"""Requests to the embedded llama.cpp server."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from yarl import URL

from plainloop._util.http import HttpClient
from plainloop.messages import Json, Reply, Request, Usage, as_openai
from plainloop.models.local.drafts import Token
from plainloop.models.local.engine import Engine
from plainloop.protocols import ChatModel, OnText

_LIKE_A_SPECIAL_TOKEN = re.compile(r"<[^<>\s\"\\]{1,60}>|\[/?[A-Z_]{2,60}\]")


class Sample(NamedTuple):
    """What the model wrote, with the probabilities that a `Reply` has no place for."""

    text: str
    cut_off: bool
    tokens: list[Token]
    openings: list[tuple[str, float]]  # the likeliest first tokens, each with its chance
    usage: Usage

    def chance_of(self, matches: Callable[[str], bool]) -> float:
        """Sum the chances of the first tokens that match."""
        return sum(chance for text, chance in self.openings if text and matches(text))


@dataclass
class Client:
    """`connect` takes the arguments of `Model`, and gives a model at a server."""

    engine: Engine
    connect: Callable[..., ChatModel]
    timeout: float
    options: Json

    async def chat(self, request: Request, on_text: OnText | None, options: Json) -> Reply:
        """Send a request as to any Chat Completions server."""
        model = self.connect(
            "llamacpp:embedded",
            base_url=self.engine.url,
            api_key=self.engine.key,
            timeout=self.timeout,
            tool_mode="native",
            **self.options | options,
        )
        started = False

        # llama.cpp gives the line break that ends SmolLM3's prompt as the start of its reply.
        def on_piece(text: str) -> None:
            nonlocal started
            piece = text if started else text.removeprefix("\n")
            started = started or bool(text)
            if piece and on_text:
                on_text(piece)

        reply = await model.complete(request.replace(cache={}), on_piece if on_text else None)
        return reply.replace(text=reply.text.removeprefix("\n"))

    async def sample(self, request: Request, options: Json) -> Sample:
        """Have the model write on. The prompt lists the tools, but no call is parsed."""
        messages = [{"role": "system", "content": request.instructions}]
        messages += map(as_openai, request.messages)
        body: Json = {"messages": messages, "logprobs": True, "top_logprobs": 1}
        if request.tools:
            functions = [
                {"name": tool.name, "description": tool.description, "parameters": tool.schema}
                for tool in request.tools
            ]
            body["tools"] = [{"type": "function", "function": each} for each in functions]
            body["tool_choice"] = "none"
        response = await self._post("/v1/chat/completions", self.options | body | options)

        choice, usage = response["choices"][0], response["usage"]
        tokens = (choice.get("logprobs") or {}).get("content") or []
        openings = tokens[0]["top_logprobs"] if tokens else []
        return Sample(
            text=choice["message"]["content"] or "",
            cut_off=choice["finish_reason"] == "length",
            tokens=[Token(bytes(token["bytes"]), -token["logprob"]) for token in tokens],
            openings=[(token["token"].strip(), math.exp(token["logprob"])) for token in openings],
            usage=Usage(usage["prompt_tokens"], usage["completion_tokens"]),
        )

    async def escape_special_tokens(self, request: Request) -> Request:
        """Put a zero-width space in each special token, or a result could forge a user's turn."""
        text = msgspec.json.encode(request.replace(cache={}, on_reasoning=None)).decode()
        suspects = set(_LIKE_A_SPECIAL_TOKEN.findall(text))
        if not suspects:
            return request
        found = await self._post("/tokenize", {"content": "\n".join(suspects), "with_pieces": True})
        for special in suspects & {str(token["piece"]) for token in found["tokens"]}:
            text = text.replace(special, f"{special[0]}\u200b{special[1:]}")
        return msgspec.json.decode(text, type=Request).replace(on_reasoning=request.on_reasoning)

    async def _post(self, path: str, body: Json) -> Any:
        headers = {"Authorization": f"Bearer {self.engine.key}"}
        client = HttpClient(URL(self.engine.url + path), headers, self.timeout)
        response = await client.post(msgspec.json.encode(body), lambda event: None)
        return json.loads(response or b"")
