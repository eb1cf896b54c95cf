"""A budget with which a run that hit one ceiling would not just hit the next."""

import math

from plainloop.budget import plan_request
from plainloop.events import Budget, Replied
from plainloop.messages import Usage
from plainloop.state import State

MARGIN = 1.25
MAX_STEPS_AHEAD = 100_000


def sufficient_budget(state: State) -> Budget:
    """Estimate the limits for all of `max_steps`, or for twice as many if those ran out.

    It supposes that the prompt goes on growing as it has, and that nothing is read from a cache.
    """
    budget, spent, model = state.budget, state.total(), state.conversation.model
    steps = budget.max_steps if spent.steps < budget.max_steps else max(2 * budget.max_steps, 20)
    ahead = min(steps - spent.steps, MAX_STEPS_AHEAD)
    done = max(spent.steps, 1)

    inputs = [each.usage.input_tokens for each in state.events if isinstance(each, Replied)]
    next_request = plan_request(state, None)
    # Sub-agents' prompts may be larger than this run's own.
    size = max(state.conversation.estimate_input(next_request), spent.usage.input_tokens // done)
    growth = max(size - inputs[0], 0) / len(inputs) if inputs else 0
    largest = min(size + growth * ahead, max(state.conversation.window or math.inf, size))
    average = min(size + growth * ahead / 2, largest)
    output = spent.usage.output_tokens / done

    # The last request must also have room for its reservation.
    last = Usage(round(largest) + next_request.max_input, next_request.max_output)
    usual = Usage(round(average), round(output))
    tokens = usual.total_tokens * ahead + last.total_tokens
    rate = model.rate_for(last.input_tokens, assumed=True)
    dearest = model.replace(rates=(rate.replace(above=0),)) if rate else model
    cents = (dearest.cost_cents(usual) or 0) * ahead + (dearest.cost_cents(last) or 0)
    return budget.replace(
        max_steps=steps,
        max_tokens=int(_at_least(budget.max_tokens, spent.bound_tokens + tokens)),
        max_cost_cents=_at_least(budget.max_cost_cents, spent.bound_cents + cents),
        max_seconds=_at_least(budget.max_seconds, state.seconds * (1 + ahead / done)),
    )


def _at_least(limit: float, need: float) -> float:
    """Keep a limit that is enough, or else round the need up to two figures, with a margin."""
    need *= MARGIN
    if need <= limit:
        return limit
    unit: int = 10 ** max(math.floor(math.log10(need)) - 1, 0)
    return math.ceil(need / unit) * unit
