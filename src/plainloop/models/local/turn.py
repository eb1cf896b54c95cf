"""One turn of the embedded model, which in prompted mode is several requests on one prompt."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

import msgspec
from yarl import URL

from plainloop._util.http import HttpClient
from plainloop.messages import Call, Json, Reply, Request, ToolSpec, Usage, parsed
from plainloop.models.formats.markup import CALL, lift_calls
from plainloop.models.formats.prompted import rewrite
from plainloop.models.local import drafts
from plainloop.models.local.engine import Engine
from plainloop.models.model import Model
from plainloop.protocols import OnText

_LIKE_A_SPECIAL_TOKEN = re.compile(r"<[^<>\s\"\\]{1,60}>|\[/?[A-Z_]{2,60}\]")
_NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}  # a grammar leaves no room
# Greedy decoding can repeat a passage until the output limit. This makes a long repeat unlikely.
_NO_CIRCLES = {"dry_multiplier": 0.8, "dry_allowed_length": 12, "dry_sequence_breakers": ["\0"]}


class Turn:
    def __init__(
        self, engine: Engine, timeout: float, options: Json, on_text: OnText | None
    ) -> None:
        self._engine, self._timeout, self._options = engine, timeout, options
        self._on_text = on_text
        self._usage = Usage()  # of the requests so far; their one prompt counts once

    async def take(self, request: Request, *, prompted: bool) -> Reply:
        request = await self._defused(request)
        if not prompted:
            return await self._chat(request, {})
        if request.tools and not request.answer_only and (reply := await self._calls(request)):
            return reply.replace(usage=self._usage)
        return await self._answer(request)

    async def _calls(self, request: Request) -> Reply | None:
        """None if the model should answer in words."""
        chance, prose = await self._opening(request)
        if not (tools := drafts.worth_offering(request, chance)):
            return None
        reply, draft = await self._draft(request, tools)
        doubtful = draft.doubt(prose) > drafts.MAX_DOUBT
        if reply.finish == "length":
            return None if doubtful else reply
        new = drafts.unrepeated(reply.calls, request)
        guessed = draft.guessed(_prompt(request))
        sound = [call for call in new if not any(n in call.arguments.values() for n in guessed)]
        if new and not sound and prose < drafts.USUAL_PROSE:
            return await self._prerequisite(request, new[0])
        return Reply(calls=tuple(sound)) if sound and not doubtful else None

    async def _prerequisite(self, request: Request, call: Call) -> Reply | None:
        """In place of a call that had to guess, one to a tool that its description refers to."""
        advice = " ".join(tool.description for tool in request.tools if tool.name == call.name)
        named = {word.rstrip(".") for word in re.findall(r"[\w.-]+", advice)} - {call.name}
        # A name that is a plain word, such as "delete", may be in the text by chance.
        tools = [t for t in request.tools if (t.label or t.name) in named and not t.name.isalpha()]
        if not tools:
            return None
        reply, draft = await self._draft(request.replace(parallel=False), tools)
        guessed = draft.guessed(_prompt(request))
        return reply if drafts.unrepeated(reply.calls, request) and not guessed else None

    async def _opening(self, request: Request) -> tuple[float, float]:
        """The chances that the reply would start with a call, and with a word."""
        choice = await self._sample(request, {"max_tokens": 1, "top_logprobs": 20})
        tokens = (choice.get("logprobs") or {}).get("content")
        likely = tokens[0]["top_logprobs"] if tokens else []
        chances = [(t["token"].strip(), math.exp(t["logprob"])) for t in likely]
        call = sum(chance for text, chance in chances if text and CALL.startswith(text))
        return call, sum(chance for text, chance in chances if text[:1].isalpha())

    async def _draft(
        self, request: Request, tools: Sequence[ToolSpec]
    ) -> tuple[Reply, drafts.Draft]:
        if (room := self._room(request) * 3 // 4) <= 0:  # the rest is for an answer in its place
            return Reply(finish="length"), drafts.Draft([])
        grammar = drafts.grammar(tools, parallel=request.parallel)
        choice = await self._sample(request, {"max_tokens": room, "grammar": grammar})
        finish: Any = "length" if choice["finish_reason"] == "length" else "stop"
        reply = lift_calls(Reply(choice["message"]["content"] or "", finish=finish))
        tokens = [
            drafts.Token(bytes(token["bytes"]), -token["logprob"])
            for token in (choice.get("logprobs") or {}).get("content", ())
        ]
        return reply.replace(calls=tuple(map(parsed, reply.calls))), drafts.Draft(tokens)

    async def _answer(self, request: Request) -> Reply:
        if (room := self._room(request)) <= 0:
            return Reply(finish="length", usage=self._usage)
        limits: Json = {}
        if request.tools or request.output_schema:
            limits = {"grammar": drafts.answer_grammar(request.output_schema), **_NO_THINKING}
        if request.tools and not request.output_schema:
            limits |= {"stop": [CALL], **_NO_CIRCLES}
        plain = rewrite(request).replace(max_output=room, output_schema=None)
        reply = await self._chat(plain, limits)
        drafted = self._usage.output_tokens
        usage = reply.usage and reply.usage + Usage(output_tokens=drafted, reasoning_tokens=drafted)
        return reply.replace(usage=usage)

    def _room(self, request: Request) -> int:
        return request.max_output - self._usage.output_tokens

    async def _chat(self, request: Request, limits: Json) -> Reply:
        model = Model(
            "llamacpp:embedded",
            base_url=self._engine.url,
            api_key=self._engine.key,
            timeout=self._timeout,
            tool_mode="native",
            **self._options | limits,
        )
        return await model.complete(request.replace(cache={}), self._on_text)

    async def _sample(self, request: Request, limits: Json) -> Any:
        """A choice with its tokens' probabilities, which a `Reply` has no place for."""
        plain = rewrite(request)
        messages = [{"role": "system", "content": plain.instructions}]
        messages += [{"role": message.role, "content": message.text} for message in plain.messages]
        body = {"messages": messages, "logprobs": True, "top_logprobs": 1, **_NO_THINKING}
        response = await self._post("/v1/chat/completions", self._options | body | limits)
        used = response["usage"]
        written = self._usage.output_tokens + used["completion_tokens"]
        self._usage = Usage(used["prompt_tokens"], written)
        return response["choices"][0]

    async def _defused(self, request: Request) -> Request:
        """With a zero-width space in each special token, or a result could forge a user's turn."""
        text = msgspec.json.encode(request.replace(cache={})).decode()
        if not (suspects := set(_LIKE_A_SPECIAL_TOKEN.findall(text))):
            return request
        found = await self._post("/tokenize", {"content": "\n".join(suspects), "with_pieces": True})
        for special in suspects & {str(token["piece"]) for token in found["tokens"]}:
            text = text.replace(special, f"{special[0]}\u200b{special[1:]}")
        return msgspec.json.decode(text, type=Request)

    async def _post(self, path: str, body: Json) -> Any:
        headers = {"Authorization": f"Bearer {self._engine.key}"}
        address = HttpClient(URL(self._engine.url + path), headers, self._timeout)
        return json.loads(await address.post(msgspec.json.encode(body), lambda event: None) or b"")


def _prompt(request: Request) -> str:
    plain = rewrite(request)
    return "\n".join([plain.instructions, *(message.text for message in plain.messages)])
