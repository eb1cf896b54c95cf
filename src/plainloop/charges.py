"""Paying for a request that is outside the loop, such as one for embeddings.

It is held by the same ceilings as the loop's own, and may be under way beside one of those.
"""

import functools
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

from plainloop.errors import ModelError, Stop
from plainloop.events import Charged, Requested, Reserved
from plainloop.loop import is_credible, within_ceilings
from plainloop.messages import ModelInfo, Usage
from plainloop.run import Run

T = TypeVar("T")


async def pay_for(
    run: Run,
    purpose: str,
    wanted: Requested,
    send: Callable[[Requested], Awaitable[tuple[T, Usage | None]]],
) -> T:
    """Reserve the most that a request can cost, or raise Stop; then send it, and charge the run.

    Args:
        wanted: Its largest input and output, and its `model`.
        send: Gets the request as it was granted. Returns a value, and the usage if it is known.
    """
    model = wanted.model or run.state.conversation.model
    wanted = wanted.replace(model=model, ticket=run.ticket_prefix + os.urandom(4).hex())
    payers = [each.state for each in (run, *run.above)]
    reservations = run.team.reservations
    if not (model.rates or model.assumed_rates) and any(p.budget.needs_price for p in payers):
        problem = f"max_cost_cents cannot be held, because the price of {model.name} is unknown"
        raise Stop(f"{problem}: pass Model(..., price=(input, output)).", "cost")

    afford = functools.partial(within_ceilings, run)
    charge = None
    try:
        granted = await reservations.fit(wanted, afford)
        for extension in run.config.extensions:
            granted = await extension.reserve(run, granted)
        granted = await reservations.fit(granted, afford)  # others may have spent meanwhile
        run.record(Reserved(purpose, granted))
        reservations.hold(wanted.ticket)
        charge = _charge(purpose, granted, model, Usage())
        await run.commit()
        charge = _charge(purpose, granted, model, None)  # unless we learn better, it was billed
        try:
            value, usage = await send(granted)
        except ModelError as error:
            if not error.billed:
                charge = _charge(purpose, granted, model, Usage())
            raise
        if usage and is_credible(usage):
            charge = _charge(purpose, granted, model, usage)
        return value
    finally:
        cents = 0.0
        if charge:
            run.record(charge)
            cents = model.cost_cents(charge.bound or charge.usage, assumed=True) or 0
        reservations.release(wanted.ticket)
        for extension in run.config.extensions:
            await extension.settle(run, wanted, cents)


def _charge(purpose: str, request: Requested, model: ModelInfo, usage: Usage | None) -> Charged:
    """Price a request. With no usage, estimate it, and keep its bound for the ceilings."""
    bound = None
    if usage is None:
        usage = Usage(request.max_input // 3, 0)
        bound = Usage(request.max_input, request.max_output)
    cents = model.cost_cents(usage) if usage.total_tokens else 0
    return Charged(purpose, usage, cents, ticket=request.ticket, bound=bound)
