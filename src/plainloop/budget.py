"""The four ceilings. Each is checked before the spend, against the most that it could be."""

import asyncio
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, TypedDict

from plainloop import compaction
from plainloop._util.text import measure
from plainloop.errors import SetupError, Stop
from plainloop.events import Aside, Budget, Requested
from plainloop.messages import ModelInfo, Rate, Usage, measure_message
from plainloop.prompt import build_aside_request
from plainloop.state import Spent, State

if TYPE_CHECKING:
    from plainloop.run import Run

CENT_DIVISOR = 1e4  # dollars per million tokens, over this, is cents per token
MIN_OUTPUT = 16  # a reply with less room than this is not worth its input


class Limits(TypedDict, total=False):
    max_steps: int | None
    max_cost_cents: float | None
    max_tokens: int | None
    max_seconds: float | None


def with_limits(budget: Budget, limits: Limits) -> Budget:
    """The budget with these ceilings in place of its own. None leaves one as it is."""
    for name, value in limits.items():
        if name not in Limits.__annotations__:
            known = ", ".join(Limits.__annotations__)
            raise SetupError(f"There is no option {name!r}; the budget's keywords are {known}.")
        if value is None:
            continue
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e18:
            raise SetupError(f"{name} must be a finite number, zero or more, not {value!r}.")
        whole = name in ("max_steps", "max_tokens")
        budget = budget.replace(
            **{name: int(value) if whole else value},
            needs_price=budget.needs_price or name == "max_cost_cents",
        )
    return budget


def require_price(budget: Budget, model: ModelInfo) -> None:
    if budget.needs_price and not model.rates:
        raise SetupError(
            f"max_cost_cents cannot be enforced, because the price of {model.name} is unknown: "
            "pass Model(..., price=(input, output)) in US dollars per million tokens."
        )


def check_time(budget: Budget, seconds: float) -> None:
    if seconds >= budget.max_seconds:
        raise out_of_time(budget)


def out_of_time(budget: Budget) -> Stop:
    return Stop(f"It used all of its {budget.max_seconds:g} seconds.", "time")


class Reservations(set["Run"]):
    """The runs that pay from one budget and have a request under way, and so a reservation."""

    _released: asyncio.Event | None = None

    async def fit(self, wanted: Requested, cut: Callable[[Requested], Requested]) -> Requested:
        """Most of a reservation comes back, so a request waits for that rather than be cut."""
        while True:
            try:
                intent = cut(wanted)
                if intent.max_output == wanted.max_output or not self:
                    return intent
            except Stop:
                if not self:
                    raise
            self._released = self._released or asyncio.Event()
            await self._released.wait()

    def release(self, run: "Run") -> None:
        self.remove(run)
        if self._released:
            self._released.set()
            self._released = None


async def reserve(run: "Run", aside: Aside | None) -> Requested:
    """The next request, cut to what this run's budget and each one above it can pay for."""
    model = run.state.conversation.model

    def cut(intent: Requested) -> Requested:
        for payer in (run, *run.above):
            try:
                intent = afford(intent, model, payer.state.budget, payer.state.total(reserved=True))
            except Stop as stop:
                stop.run_id = payer.state.id
                raise
        return intent

    return await run.reservations.fit(plan_request(run.state, aside), cut)


def plan_request(state: State, aside: Aside | None) -> Requested:
    """The next request at its largest: its input bounded, its output capped by the model."""
    conversation, model = state.conversation, state.conversation.model
    tokens, bound, counted = conversation.tokens, conversation.bound, conversation.counted_tokens
    if aside:
        request = build_aside_request(conversation, aside)
        sizes = [
            measure(f"{aside.instructions}{aside.output_schema}"),
            *map(measure_message, request.messages),
        ]
        tokens, bound, counted = sum(s.tokens for s in sizes), sum(s.bound for s in sizes) + 100, 0
    # A refusal as too long may be about the room that was asked for the output.
    output = model.max_output
    if state.overflows and output > compaction.LARGE_OUTPUT:
        output //= 4
    if window := conversation.window:
        # Some servers refuse a request whose input and cap together pass the window.
        likely = (tokens + (tokens - counted) // 2) * conversation.scale + model.overhead
        output = min(output, max(window - math.ceil(likely), window // 20, MIN_OUTPUT))
    answer_only = state.repeats.answer_only and not aside
    return Requested(bound + model.overhead, output, None, answer_only, aside)


def afford(request: Requested, model: ModelInfo, budget: Budget, spent: Spent) -> Requested:
    """The request, priced, with no more output than the rest of the budget can pay for; or Stop."""
    if spent.steps >= budget.max_steps and not request.aside:
        raise Stop(f"It used all of its {budget.max_steps} steps.", "steps")
    least = min(MIN_OUTPUT, request.max_output)
    output = min(
        request.max_output, budget.max_tokens - spent.usage.total_tokens - request.max_input
    )
    if output < least:
        limit = f"{budget.max_tokens:,} tokens"
        raise Stop(f"Another request could pass the limit of {limit}.", "tokens")
    if not model.rates:
        return request.replace(max_output=output)

    # The worst case: all of the input is written to the cache, at the highest tier in reach.
    rate = _tier(model, request.max_input)
    input_cents = request.max_input * max(rate.input, rate.cache_write or 0) / CENT_DIVISOR
    left, per_token = budget.max_cost_cents - spent.cents - input_cents, rate.output / CENT_DIVISOR
    if left < least * per_token:
        limit = f"{budget.max_cost_cents:g} cents"
        raise Stop(f"Another request could pass the limit of {limit}.", "cost")
    if left < output * per_token:
        output = math.floor(left / per_token)
    return request.replace(max_output=output, max_cents=input_cents + output * per_token)


def cost_cents(model: ModelInfo, usage: Usage) -> float | None:
    if not model.rates:
        return None
    rate = _tier(model, usage.input_tokens)
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    return (
        max(usage.input_tokens - read - written, 0) * rate.input
        + read * (rate.input if rate.cache_read is None else rate.cache_read)
        + written * (rate.input if rate.cache_write is None else rate.cache_write)
        + usage.output_tokens * rate.output
    ) / CENT_DIVISOR


def _tier(model: ModelInfo, input_tokens: int) -> Rate:
    for rate in reversed(model.rates):
        if input_tokens > rate.above:
            break
    return rate
