"""The four ceilings. Each is checked before the spend, against the most that it could be."""

import math
from typing import TypedDict

from plainloop import context
from plainloop.errors import SetupError, Stop
from plainloop.events import Aside, Budget, Requested
from plainloop.messages import ModelInfo, Rate, Usage
from plainloop.state import Spent, State
from plainloop.text import Size, measure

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


def check_steps(budget: Budget, spent: Spent) -> None:
    if spent.steps >= budget.max_steps:
        raise Stop(f"It used all of its {budget.max_steps} steps.", "steps")


def plan_request(state: State, aside: Aside | None) -> Requested:
    """The next request at its largest: its input bounded, its output capped by the model."""
    conversation, model = state.conversation, state.conversation.model
    size = Size(conversation.tokens, conversation.bound)
    if aside:
        tokens, bound = measure(aside.instructions + context.transcript(conversation, aside))
        size = Size(tokens, bound + 100 + len(str(aside.output_schema or "")))
    output = model.max_output
    if conversation.window:
        room = conversation.window - int(size.tokens * conversation.scale * 1.05) - model.overhead
        output = min(output, max(room, MIN_OUTPUT))
    answer_only = state.repeats.warnings >= 2 and not aside
    return _priced(Requested(size.bound + model.overhead, output, None, answer_only, aside), model)


def afford(request: Requested, model: ModelInfo, budget: Budget, spent: Spent) -> Requested:
    """The request with no more output than the rest of the budget can pay for, or Stop."""
    least = min(MIN_OUTPUT, request.max_output)
    output = budget.max_tokens - spent.usage.total_tokens - request.max_input
    if output < least:
        raise Stop(
            f"Another request could pass the limit of {budget.max_tokens:,} tokens.", "tokens"
        )
    if model.rates:
        rate = _dearest(model, request.max_input)
        left = (budget.max_cost_cents - spent.cents) * 1e4 - request.max_input * rate.input
        if left < least * rate.output:
            limit = f"{budget.max_cost_cents:g} cents"
            raise Stop(f"Another request could pass the limit of {limit}.", "cost")
        if rate.output:
            output = min(output, math.floor(left / rate.output))
    if output >= request.max_output:
        return request
    return _priced(request.replace(max_output=output), model)


def cost_cents(model: ModelInfo, usage: Usage) -> float | None:
    if not model.rates:
        return None
    rate = _tiers(model, usage.input_tokens)[-1]
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    return (
        max(usage.input_tokens - read - written, 0) * rate.input
        + read * (rate.input if rate.cache_read is None else rate.cache_read)
        + written * (rate.input if rate.cache_write is None else rate.cache_write)
        + usage.output_tokens * rate.output
    ) / 1e4


def _priced(request: Requested, model: ModelInfo) -> Requested:
    if not model.rates:
        return request
    rate = _dearest(model, request.max_input)
    cents = (request.max_input * rate.input + request.max_output * rate.output) / 1e4
    return request.replace(max_cents=cents)


def _tiers(model: ModelInfo, input_tokens: int) -> list[Rate]:
    return [rate for rate in model.rates if input_tokens > rate.above] or [model.rates[0]]


def _dearest(model: ModelInfo, max_input: int) -> Rate:
    """The worst case: all of the input is written to the cache, at the highest tier in reach."""
    rate = _tiers(model, max_input)[-1]
    return Rate(max(rate.input, rate.cache_write or 0), rate.output)
