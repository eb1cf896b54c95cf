"""The four ceilings. Each is checked before the spend, against the most that it could be."""

import asyncio
import math
from collections.abc import Callable, Hashable
from typing import TypedDict

from plainloop import compaction
from plainloop._util.text import measure
from plainloop.errors import SetupError, Stop
from plainloop.events import Aside, Budget, Requested
from plainloop.messages import CENT_DIVISOR, ModelInfo, measure_message
from plainloop.prompt import build_aside_request
from plainloop.state import Spent, State

MIN_OUTPUT = 16  # a reply with less room than this is not worth its input


class Limits(TypedDict, total=False):
    max_steps: int | None
    max_cost_cents: float | None
    max_tokens: int | None
    max_seconds: float | None


def with_limits(budget: Budget, limits: Limits) -> Budget:
    """Return the budget with these ceilings in place of its own. None leaves one as it is."""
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
    """Refuse a money ceiling that was asked for, if it cannot be held on this model."""
    if not budget.needs_price:
        return
    if not model.rates:
        raise SetupError(
            f"max_cost_cents cannot be enforced, because the price of {model.name} is unknown: "
            "pass Model(..., price=(input, output)) in US dollars per million tokens."
        )
    if not (model.obeys_cap or model.output_limit):
        raise SetupError(
            f"max_cost_cents cannot be enforced, because {model.name} obeys no cap on its output "
            "and its own maximum is unknown: choose another model, or leave the ceiling out."
        )


def check_time(budget: Budget, seconds: float) -> None:
    if seconds >= budget.max_seconds:
        raise out_of_time(budget)


def out_of_time(budget: Budget) -> Stop:
    return Stop(f"It used all of its {budget.max_seconds:g} seconds.", "time")


def check_steps(budget: Budget, spent: Spent) -> None:
    if spent.steps >= budget.max_steps:
        raise Stop(f"It used all of its {budget.max_steps} steps.", "steps")


def fit_tokens(request: Requested, budget: Budget, spent: Spent) -> Requested:
    """Cut the request's output to the tokens that are left, or raise Stop."""
    left = budget.max_tokens - spent.bound_tokens - request.max_input
    if left >= request.max_output:
        return request
    if left < MIN_OUTPUT:
        limit = f"{budget.max_tokens:,} tokens"
        raise Stop(f"Another request could pass the limit of {limit}.", "tokens")
    return request.replace(max_output=left)


def fit_cost(request: Requested, model: ModelInfo, budget: Budget, spent: Spent) -> Requested:
    """Price the request, and cut its output to the money that is left, or raise Stop."""
    rate = model.rate_for(request.max_input, assumed=True)
    if rate is None:
        return request
    # The worst case: all of the input is written to the cache, at the highest tier in reach.
    input_cents = request.max_input * max(rate.input, rate.cache_write or 0) / CENT_DIVISOR
    left = budget.max_cost_cents - spent.bound_cents - input_cents
    per_token = rate.output / CENT_DIVISOR

    output, least = request.max_output, min(MIN_OUTPUT, request.max_output)
    if budget.needs_price and output and not model.obeys_cap:
        output = least = max(model.output_limit or 0, output)
    if left < least * per_token:
        problem = f"Another request could pass the limit of {budget.max_cost_cents:g} cents."
        if not model.rates:
            problem += f" A high price is assumed for {model.name}: pass Model(..., price=)."
        raise Stop(problem, "cost")
    if left < output * per_token:
        output = math.floor(left / per_token)
    cents = input_cents + output * per_token
    return request.replace(max_output=min(output, request.max_output), max_cents=cents)


def plan_request(state: State, aside: Aside | None) -> Requested:
    """Describe the next request at its largest: its input bounded, and its output capped."""
    conversation, model = state.conversation, state.conversation.model
    tokens, bound, counted = conversation.tokens, conversation.bound, conversation.counted_tokens
    if aside:
        messages = build_aside_request(conversation, aside).messages
        sizes = [measure(f"{aside.instructions}{aside.output_schema}")]
        sizes += map(measure_message, messages)
        tokens = sum(size.tokens for size in sizes)
        bound = sum(size.bound for size in sizes) + 100
        counted = 0

    output = model.max_output
    if state.setbacks.cut_off_thinking and model.output_limit:  # it needs more room to think
        output = max(min(output * 4**state.setbacks.cut_off_thinking, model.output_limit), output)
    if state.setbacks.overflows:
        output = compaction.output_after(state.setbacks.overflows, output, tokens)
    if window := conversation.window:
        # Some servers refuse a request whose input and cap together pass the window.
        likely = (tokens + (tokens - counted) // 2) * conversation.scale + model.overhead
        output = min(output, max(window - math.ceil(likely), window // 20, MIN_OUTPUT))
    answer_only = state.loops.answer_only and not aside
    return Requested(bound + model.overhead, output, None, answer_only=answer_only, aside=aside)


class Reservations:
    """The requests under way that pay from one budget."""

    def __init__(self) -> None:
        self._holders: set[Hashable] = set()
        self._released: asyncio.Event | None = None

    async def fit(self, wanted: Requested, cut: Callable[[Requested], Requested]) -> Requested:
        """Wait for other requests to end rather than be cut, since most of theirs comes back."""
        while True:
            try:
                intent = cut(wanted)
                if intent.max_output == wanted.max_output or not self._holders:
                    return intent
            except Stop:
                if not self._holders:
                    raise
            self._released = self._released or asyncio.Event()
            await self._released.wait()

    def hold(self, holder: Hashable) -> None:
        self._holders.add(holder)

    def release(self, holder: Hashable) -> None:
        self._holders.discard(holder)
        if self._released:
            self._released.set()
            self._released = None
