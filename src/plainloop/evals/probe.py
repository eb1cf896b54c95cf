"""Try a live model on what an agent needs of it. Each check is a small run of a real agent."""

import math
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from plainloop.agent import Agent
from plainloop.errors import ModelError, SetupError
from plainloop.events import Ended, Requested, TextDelta
from plainloop.messages import ModelInfo, Reply, Request, Value, parsed
from plainloop.prompt import Instructions
from plainloop.protocols import ChatModel, OnText
from plainloop.runs.result import Result
from plainloop.tools.tool import tool

MAX_TOKENS = 30_000  # for the whole probe, and all that holds a model with no known price
MAX_DEFAULT_CENTS = 10
MAX_OUTPUT = 2048  # leaves a thinking model room to think
SMALL_CAP = 32
INSTRUCTIONS = Instructions.only("Answer briefly. Call a tool only for what you cannot know.")
CODES = {"Oslo": "4817", "Lima": "9362"}  # a model can only know these from the tool

Status = Literal["ok", "failed", "skipped", "not run"]

USE_PROMPTED = (
    "Turn on the server's tool parser (llama-server --jinja, vLLM --enable-auto-tool-choice), "
    'or pass tool_mode="prompted".'
)
CHECK_TEMPLATE = (
    "Check that the server's chat template shows calls and their results, "
    'or pass tool_mode="prompted".'
)
REPORT_IT = "If the error names an option, change that. Otherwise put this output in a bug report."


class Finding(Value, frozen=True, omit_defaults=False):
    """The outcome of one check. "skipped" does not apply to this model; "not run" could not run."""

    check: str
    status: Status
    detail: str
    remedy: str = ""


class Verdict(NamedTuple):
    status: Status
    detail: str
    remedy: str = ""


class Unfinished(Exception):
    """A check's run ended in no answer, so there is nothing more to look at."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Exchange(NamedTuple):
    request: Request
    reply: Reply
    streamed: bool


@dataclass
class Recorder:
    """A model that caps another's output, and keeps what passed in one run."""

    model: ChatModel
    max_output: int
    exchanges: list[Exchange] = field(default_factory=list)
    errors: list[tuple[Request, ModelError]] = field(default_factory=list)
    last_error: ModelError | None = None

    async def prepare(self) -> ModelInfo:
        info = await self.model.prepare()
        cap = min(info.max_output, self.max_output)
        return info.replace(max_output=cap, output_limit=cap)

    async def complete(self, request: Request, on_text: OnText | None) -> Reply:
        try:
            reply = await self.model.complete(request, on_text)
        except ModelError as error:
            self.errors.append((request, error))
            self.last_error = error
            raise
        self.last_error = None
        self.exchanges.append(Exchange(request, reply, streamed=on_text is not None))
        return reply


@dataclass
class Trial:
    """One run, and what the model did in it."""

    result: Result
    exchanges: list[Exchange]
    errors: list[tuple[Request, ModelError]]
    last_error: ModelError | None  # if no reply came after it
    pieces: list[str]  # of the last reply, as they were streamed


@dataclass
class Door:
    city: str
    code: int


@tool(read_only=True)
def get_door_code(city: Literal["Oslo", "Lima"]) -> str:
    """Get the door code of our office in a city."""
    return CODES[city]


def default_ceiling(info: ModelInfo) -> float:
    """Choose a ceiling in cents: one, or as many as a dear model needs to finish."""
    rate = info.rates[0]
    cents = (5000 * rate.input + 1000 * rate.output) / 10_000
    return min(max(math.ceil(cents), 1), MAX_DEFAULT_CENTS)


class Probe:
    """The checks, which share one ceiling. `max_cents` is None if the price is unknown."""

    def __init__(self, model: ChatModel, info: ModelInfo, max_cents: float | None = None) -> None:
        if max_cents is not None and not info.rates:
            raise SetupError("The model's price is unknown: give --price too, or no cost ceiling.")
        if max_cents is not None and not 0 <= max_cents < math.inf:
            raise SetupError("The cost ceiling must be a finite number of cents, zero or more.")
        if max_cents is None and info.rates:
            max_cents = default_ceiling(info)
        self.max_cents = max_cents
        self.cents = 0.0
        self.tokens = 0
        self._model = model
        self._info = info
        self._exchanges: list[Exchange] = []

    async def findings(self) -> AsyncIterator[Finding]:
        """Run the checks in order, and yield each finding as it is made."""
        checks = {
            "answer": self._check_answer,
            "output cap": self._check_cap,
            "tool call": self._check_call,
            "parallel calls": self._check_parallel,
            "stream": self._check_stream,
            "reasoning": self._check_reasoning,
            "typed output": self._check_typed_output,
        }
        for name, check in checks.items():
            if name != "answer" and not self._exchanges:
                yield Finding(name, "not run", "The first request got no reply.")
                continue
            try:
                verdict = await check()
            except Unfinished as unfinished:
                verdict = unfinished.verdict
            yield Finding(name, *verdict)
        yield Finding("usage", *self._check_usage())
        yield Finding("price", *self._check_price())

    async def _check_answer(self) -> Verdict:
        trial = await self._run("What is the capital of France?")
        _require_answer(trial, "Check the model's name, the key, the address and your balance.")
        return _passed(trial, "It answers.")

    async def _check_cap(self) -> Verdict:
        goal = "Count from 1 to 60, with a space between the numbers."
        trial = await self._run(goal, max_output=SMALL_CAP, max_steps=1)
        if not trial.exchanges:
            _require_answer(trial, REPORT_IT)
        request, reply, _ = trial.exchanges[0]
        cap = request.max_output
        # A word is at least one token, whatever the usage says.
        written = max(len(reply.text.split()), reply.usage.output_tokens if reply.usage else 0)
        if written > cap:
            return Verdict(
                "failed",
                f"It wrote {written} tokens or more under a cap of {cap}.",
                "A run's last reply can pass its budget. Set a spending limit at the provider, "
                "and use the provider's prefix if it has one.",
            )
        if reply.finish == "length":
            return _passed(trial, f"It stops at {cap} tokens, and says so.")
        if written == cap:
            return Verdict(
                "failed",
                "It reports a reply that was cut off as complete.",
                "Pass a max_output= well above your longest answer.",
            )
        return Verdict("skipped", "The reply ended before it reached the cap.")

    async def _check_call(self) -> Verdict:
        trial = await self._run("What is the door code in Oslo?", tools=[get_door_code])
        _require_codes(trial, "Oslo")
        mode = "prompted" if (await self._model.prepare()).prompted else "native"
        return _passed(trial, f"It calls a tool and reads the result ({mode}).")

    async def _check_parallel(self) -> Verdict:
        goal = "Get the door codes in Oslo and in Lima, both at once."
        trial = await self._run(goal, tools=[get_door_code])
        _require_codes(trial, "Oslo", "Lima")
        if all(len(exchange.reply.calls) < 2 for exchange in trial.exchanges):
            return Verdict(
                "failed",
                "It makes one call in each reply.",
                "Agents still work, with a step for each call: allow for that in max_steps.",
            )
        return _passed(trial, "It makes two calls in one reply.")

    async def _check_stream(self) -> Verdict:
        goal = "What is the door code in Lima? Answer in a full sentence."
        trial = await self._run(goal, tools=[get_door_code], stream=True)
        _require_codes(trial, "Lima", remedy="Use run() in place of stream().")
        if "".join(trial.pieces).strip() != trial.result.answer.strip():
            return Verdict(
                "failed",
                "The streamed text differs from the answer.",
                "Turn on the server's reasoning parser, or show only result.answer.",
            )
        if len(trial.pieces) < 2:
            return Verdict(
                "failed",
                "The answer came in one piece.",
                "Turn on streaming at the server or the gateway, or use run().",
            )
        return _passed(trial, f"A call arrives whole, and the answer in {len(trial.pieces)} parts.")

    async def _check_reasoning(self) -> Verdict:
        """Send reasoning back twice: with a call's result, and with the user's next message."""
        goals = "What is the door code in Oslo?", "Tell me that code again."
        trial = await self._run(*goals, tools=[get_door_code])
        for request, error in trial.errors:
            refused = error.kind == "fatal" or error.learned
            if refused and any(message.reasoning for message in request.messages):
                return Verdict(
                    "failed",
                    f"Its own reasoning was refused when sent back. {error}",
                    "Use the provider's prefix, and no gateway that rewrites replies; "
                    "or turn thinking off.",
                )
        _require_codes(trial, "Oslo")
        if not any(exchange.reply.reasoning for exchange in trial.exchanges[:-1]):
            return Verdict("skipped", "A second turn works, but the model returned no reasoning.")
        return _passed(trial, "Its reasoning is accepted back, after a call and on the next turn.")

    async def _check_typed_output(self) -> Verdict:
        goal = "The door code in Lima is 9362. Give the city and the code."
        trial = await self._run(goal, output=Door)
        remedy = "Use a simpler output= type, or a stronger model."
        _require_answer(trial, remedy)
        if trial.result.answer != Door("Lima", 9362):
            return Verdict("failed", "The answer fits the schema, with wrong values.", remedy)
        attempt = len(trial.exchanges)
        return _passed(trial, f"The answer fits the schema, on attempt {attempt}.")

    def _check_usage(self) -> Verdict:
        if not self._exchanges:
            return Verdict("not run", "There is no reply to look at.")
        missing = [each for each in self._exchanges if not _has_usage(each.reply)]
        if not missing:
            return Verdict("ok", f"All {len(self._exchanges)} replies report their tokens.")
        where = " in streams" if all(each.streamed for each in missing) else ""
        return Verdict(
            "failed",
            f"Token counts are missing{where}.",
            "Such replies are estimated, so costs are not exact: turn usage on at the server.",
        )

    def _check_price(self) -> Verdict:
        if not self._info.rates:
            return Verdict(
                "failed",
                "The price is unknown, so costs cannot be counted.",
                "Pass price=(input, output), in US dollars per million tokens.",
            )
        rate = self._info.rates[0]
        return Verdict("ok", f"${rate.input:g} in and ${rate.output:g} out, per million tokens.")

    async def _run(
        self, *goals: str, max_output: int = MAX_OUTPUT, stream: bool = False, **options: Any
    ) -> Trial:
        """Put each goal to an agent, as turns of one conversation, within what is left to spend."""
        recorder = Recorder(self._model, max_output)
        options = {"max_steps": 4} | options
        agent = Agent(recorder, instructions=INSTRUCTIONS, store=":memory:", **options)
        pieces: list[str] = []
        async with agent:
            for goal in goals:
                if stream:
                    result = await _follow(agent, goal, pieces, self._left())
                else:
                    result = await agent.arun(goal, thread="probe", **self._left())
                self.cents += result.cost_cents or 0
                self.tokens += result.usage.total_tokens
                if result.outcome != "done":
                    break
        self._exchanges += recorder.exchanges
        return Trial(result, recorder.exchanges, recorder.errors, recorder.last_error, pieces)

    def _left(self) -> dict[str, Any]:
        cents = None if self.max_cents is None else max(self.max_cents - self.cents, 0)
        return {"max_cost_cents": cents, "max_tokens": max(MAX_TOKENS - self.tokens, 0)}


async def _follow(agent: Agent, goal: str, pieces: list[str], limits: dict[str, Any]) -> Result:
    async for event in agent.astream(goal, **limits):
        if isinstance(event, TextDelta):
            pieces.append(event.text)
        elif isinstance(event, Requested):
            pieces.clear()
    assert isinstance(event, Ended)
    result: Result = event.result
    return result


def _has_usage(reply: Reply) -> bool:
    return bool(reply.usage and reply.usage.input_tokens and reply.usage.output_tokens)


def _passed(trial: Trial, detail: str) -> Verdict:
    if trial.errors:
        detail += f" It took a retry: {trial.errors[0][1]}"
    return Verdict("ok", detail)


def _require_answer(trial: Trial, remedy: str) -> None:
    """Raise Unfinished with the cause, unless the run ended in an answer."""
    result = trial.result
    if result.outcome == "done":
        return
    if trial.last_error:
        raise Unfinished(Verdict("failed", str(trial.last_error), remedy))
    if result.reason == "cost":
        raise Unfinished(
            Verdict("not run", "It could pass the ceiling.", "Raise --max-cost-cents.")
        )
    if result.reason == "asked":
        remedy = "Use a stronger model, or say in the instructions when to escalate."
        raise Unfinished(Verdict("failed", "It called escalate on a task that it can do.", remedy))
    last = trial.exchanges[-1].reply if trial.exchanges else None
    if last and last.finish == "length":
        remedy = "If the model thinks, lower its reasoning_effort, or allow a large max_output."
        raise Unfinished(Verdict("failed", "It wrote up to the cap without an answer.", remedy))
    if result.reason == "tokens":
        raise Unfinished(Verdict("not run", f"It could pass {MAX_TOKENS:,} tokens in all."))
    raise Unfinished(Verdict("failed", f"It gave no usable answer ({result.reason}).", remedy))


def _require_codes(trial: Trial, *cities: str, remedy: str = "") -> None:
    """Raise Unfinished, unless the tool ran for each city and the answer holds what it returned."""
    called = {
        call.arguments.get("city")
        for exchange in trial.exchanges
        for call in map(parsed, exchange.reply.calls)
        if call.name == get_door_code.name and isinstance(call.arguments.get("city"), str)
    }
    _require_answer(trial, remedy or (CHECK_TEMPLATE if called else USE_PROMPTED))
    if not called.issuperset(cities):
        detail = "It answered without the calls that the question needs."
        raise Unfinished(Verdict("failed", detail, remedy or USE_PROMPTED))
    digits = "".join(filter(str.isdigit, trial.result.answer))  # it may write 4-8-1-7
    if not all(CODES[city] in digits for city in cities):
        detail = "Its answer lacks what the tool returned."
        raise Unfinished(Verdict("failed", detail, remedy or CHECK_TEMPLATE))
