"""One turn of a small model, in several requests on one prompt.

Left alone, a small model calls something whatever it is asked, makes up arguments, and calls
again once it has the result. So it drafts its calls under a grammar, and only those that pass a
few checks are made. If none is left, it answers in words.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from plainloop.messages import Call, Json, Message, Reply, Request, ToolSpec, Usage
from plainloop.models.formats.endpoint import Provider
from plainloop.models.formats.markup import CALL
from plainloop.models.formats.prompted import rewrite
from plainloop.models.formats.schemas import FittedTools
from plainloop.models.local import drafts, grammars
from plainloop.models.local.client import Client, Sample
from plainloop.models.local.drafts import Draft
from plainloop.protocols import OnText

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}  # a grammar leaves no room
# Greedy decoding can repeat a passage until the output limit. This makes a long repeat unlikely.
_NO_REPEATS = {"dry_multiplier": 0.8, "dry_allowed_length": 12, "dry_sequence_breakers": ["\0"]}

# docs/local-models.md says how these were chosen. For SmolLM2:
MAX_DOUBT = 0.005
USUAL_PROSE = 0.02
# For SmolLM3:
REVIEW_QUESTION = "Is that function meant for what I asked? Answer Yes or No."
CANNOT = "No function can be used for this. Tell me that you cannot do it."
GO_AHEAD = "Make that call."
MIN_CONFIDENCE = 0.2  # the chance that it would call, times the chance that it then says yes
INSISTING = 0.7  # above this chance of a call, it has no answer in mind
MIN_CHANCE_TO_SEARCH = 0.1  # it doubts tools that it cannot see


class Turn(ABC):
    """The steps of a turn. A subclass says how tools are presented, and how a draft is judged."""

    call_format: ClassVar[grammars.CallFormat]
    min_call_chance: float  # below this it is not worth drafting
    answer_options: ClassVar[Json]  # for an answer in words, where tools are on offer

    def __init__(self, client: Client, request: Request, on_text: OnText | None) -> None:
        self.client = client
        self.request = request
        self.on_text = on_text
        self.prompt = self.present(request)
        self.call_chance = 0.0  # that the reply would start with a call
        self.prose_chance = 0.0  # and that it would start with a word
        self.usage = Usage()  # of the requests so far; their one prompt counts once

    @abstractmethod
    def present(self, request: Request) -> Request:
        """Return the request as the server gets it."""

    @abstractmethod
    async def fits(self, draft: Draft) -> bool:
        """Judge whether the drafted calls suit what was asked."""

    def needs_a_tool(self) -> bool:
        """Tell whether to look for another tool when the model's call had to guess."""
        return True

    async def take(self) -> Reply:
        """Return calls if the model has sound ones to make, and else its answer."""
        may_call = self.request.tools and not self.request.answer_only
        if may_call and (reply := await self._choose_calls()):
            return reply.replace(usage=self.usage)
        return await self._answer()

    async def sample(self, prompt: Request, **options: object) -> Sample:
        """Sample from the model, and count the tokens."""
        sample = await self.client.sample(prompt, options | NO_THINKING)
        read = 0 if self.usage.input_tokens else sample.usage.input_tokens
        self.usage += Usage(read, sample.usage.output_tokens)
        return sample

    @property
    def room(self) -> int:
        """Count the tokens that this turn may still write."""
        return self.request.max_output - self.usage.output_tokens

    async def _choose_calls(self) -> Reply | None:
        opening = await self.sample(self.prompt, max_tokens=1, top_logprobs=20)
        self.call_chance = opening.chance_of(CALL.startswith)
        self.prose_chance = opening.chance_of(lambda text: text[0].isalpha())
        tools = drafts.tools_to_offer(self.request, self.call_chance)
        if not tools or self.call_chance <= self.min_call_chance:
            return None

        draft = await self.draft(self.prompt, tools, parallel=self.request.parallel)
        if draft.cut_off:
            return Reply(calls=draft.calls, finish="length") if await self.fits(draft) else None
        new = drafts.new_calls(draft.calls, self.request)
        sound = self.sound_calls(draft)
        if new and not sound and self.needs_a_tool():
            return await self._call_prerequisite(new[0])
        return Reply(calls=sound) if sound and await self.fits(draft) else None

    async def _call_prerequisite(self, call: Call) -> Reply | None:
        """Replace a call that had to guess with one of a tool that its description names."""
        tools = self.request.tools
        advice = " ".join(tool.description for tool in tools if tool.name == call.name)
        words = {word.rstrip(".") for word in re.findall(r"[\w.-]+", advice)} - {call.name}
        # A name that is a plain word, such as "delete", may be in the text by chance.
        named = [t for t in tools if (t.label or t.name) in words and not t.name.isalpha()]
        if not named:
            return None
        draft = await self.draft(self.prompt, named, parallel=False)
        sound = self.sound_calls(draft)
        return Reply(calls=sound) if sound and not draft.cut_off else None

    def sound_calls(self, draft: Draft) -> tuple[Call, ...]:
        """Keep the calls that are no repeat, and hold no guessed number."""
        calls = drafts.new_calls(draft.calls, self.request)
        as_text = rewrite(self.request)
        texts = [as_text.instructions, *(message.text for message in as_text.messages)]
        guessed = draft.guessed_numbers("\n".join(texts))
        return tuple(c for c in calls if not any(n in c.arguments.values() for n in guessed))

    async def draft(self, prompt: Request, tools: Sequence[ToolSpec], *, parallel: bool) -> Draft:
        """Have the model write valid calls to some of these tools."""
        room = self.room * 3 // 4  # the rest is for an answer in its place
        if room <= 0:
            return Draft("", [], cut_off=True)
        grammar = grammars.calls(tools, self.call_format, parallel=parallel)
        sample = await self.sample(prompt, max_tokens=room, grammar=grammar)
        return Draft(sample.text, sample.tokens, cut_off=sample.cut_off)

    async def _answer(self) -> Reply:
        if self.room <= 0:
            return Reply(finish="length", usage=self.usage)
        request = self.request
        options: Json = {}
        if request.tools or request.output_schema:
            options = {"grammar": grammars.answer(request.output_schema), **NO_THINKING}
        if request.tools and not request.output_schema:
            options |= self.answer_options
        prompt = self.prompt.replace(max_output=self.room, output_schema=None, answer_only=True)
        reply = await self.client.chat(prompt, self.on_text, options)
        drafted = self.usage.output_tokens
        discarded = Usage(output_tokens=drafted, reasoning_tokens=drafted)
        return reply.replace(usage=reply.usage and reply.usage + discarded)


class PromptedTurn(Turn):
    """For a model whose template takes no tools. Its certainty in a draft decides."""

    call_format = grammars.ONE_LIST
    min_call_chance = 0.02
    answer_options: ClassVar[Json] = {"stop": [CALL], **_NO_REPEATS}

    def present(self, request: Request) -> Request:
        return rewrite(request)

    async def fits(self, draft: Draft) -> bool:
        # Later in a conversation words are likely whatever is needed, hence the cap.
        doubt = draft.mean_surprise() * math.sqrt(min(self.prose_chance, USUAL_PROSE))
        return doubt <= MAX_DOUBT

    def needs_a_tool(self) -> bool:
        return self.prose_chance < USUAL_PROSE


class TemplateTurn(Turn):
    """For SmolLM3, on its own template. It is as sure of a wrong call, but can tell when asked."""

    call_format = grammars.ONE_TAG_EACH
    min_call_chance = MIN_CONFIDENCE
    answer_options = _NO_REPEATS  # no stop at a call: see `take`

    def __init__(self, client: Client, request: Request, on_text: OnText | None) -> None:
        # Shown no tool but the one to give up, it makes others up in the middle of its answer.
        if all(tool.builtin and tool.name == "escalate" for tool in drafts.usable_tools(request)):
            request = request.replace(tools=())
        super().__init__(client, request, on_text)
        if request.messages[-1].role == "user" and any(tool.general for tool in request.tools):
            self.min_call_chance = MIN_CHANCE_TO_SEARCH

    async def take(self) -> Reply:
        """Take the turn. An answer may announce a call and run on into it: draft that call too."""
        reply = await super().take()
        if not (reply.text and reply.calls):
            return reply
        self.usage = reply.usage or self.usage
        calls = () if self.request.answer_only else await self._draft_announced(reply.text)
        return reply.replace(calls=calls, usage=self.usage)

    async def _draft_announced(self, announcement: str) -> tuple[Call, ...]:
        if not self.request.tools:
            return ()
        self.call_chance = 1  # it has written one
        exchange = [Message("assistant", announcement), Message("user", GO_AHEAD)]
        prompt = self.prompt.replace(messages=[*self.prompt.messages, *exchange])
        tools = drafts.usable_tools(self.request)
        draft = await self.draft(prompt, tools, parallel=self.request.parallel)
        sound = () if draft.cut_off else self.sound_calls(draft)
        return sound if sound and await self.fits(draft) else ()

    def present(self, request: Request) -> Request:
        # What all agents share comes first, so that it stays in the prompt cache.
        tools = sorted(drafts.usable_tools(request), key=lambda tool: not tool.builtin)
        # The answer's request fits the schemas too, and must find the same prompt in the cache.
        fitted = FittedTools(tuple(tools), Provider())
        return request.replace(tools=tuple(fitted.specs))

    async def fits(self, draft: Draft) -> bool:
        messages = self.prompt.messages
        if not draft.calls or self.room <= 0:
            return True  # it was cut off, and the runtime will say so
        builtins = {tool.name for tool in self.prompt.tools if tool.builtin}
        if draft.calls[0].name in builtins and messages[-1].role == "tool":
            return True  # giving up, or reading on, is never what the user asked for
        if any(tool.general and tool.name == draft.calls[0].name for tool in self.request.tools):
            return True  # asked whether a search for tools is what the user wanted, it says no
        review = [Message("assistant", draft.text), Message("user", REVIEW_QUESTION)]
        prompt = self.prompt.replace(messages=[*messages, *review])
        verdict = await self.sample(prompt, max_tokens=1, top_logprobs=20)
        yes = verdict.chance_of(lambda text: text.lower() == "yes")
        no = verdict.chance_of(lambda text: text.lower() == "no")
        fits = self.call_chance * yes >= MIN_CONFIDENCE * (yes + no)
        if not fits and self.call_chance > INSISTING:
            # Left to answer, it would write the call under another tag, or make its result up.
            self.prompt = self.prompt.replace(messages=[*messages, Message("user", CANNOT)])
        return fits
