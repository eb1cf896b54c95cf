"""One money ceiling over all the runs of an evaluation, checked before each request."""

import asyncio

from plainloop import budget
from plainloop.effects import Effects
from plainloop.errors import ModelError, Stop
from plainloop.events import Budget
from plainloop.messages import ModelInfo
from plainloop.protocol import ChatModel, OnText, Reply, Request
from plainloop.run import Run
from plainloop.state import Spent
from plainloop.teams import NO_LIMIT

EMPTY = "The evaluation reached its money ceiling: raise max_cost_cents."


class Purse:
    def __init__(self, max_cost_cents: float | None) -> None:
        default = NO_LIMIT.replace(max_cost_cents=Budget().max_cost_cents)
        self.ceiling = budget.with_limits(default, {"max_cost_cents": max_cost_cents})
        self.cents = 0.0  # spent, and reserved by the requests under way
        self.unpriced = False
        self.under_way: set[asyncio.Event] = set()


class Paying(Effects):
    """The effects of one run, which pays from a shared purse."""

    def __init__(self, purse: Purse) -> None:
        self.purse = purse
        self.went_short = False

    async def prepare(self, model: ChatModel, run: Run | None) -> ModelInfo:
        info = await model.prepare()
        budget.require_price(self.purse.ceiling, info)
        return info

    async def complete(self, run: Run, request: Request, on_text: OnText | None) -> Reply:
        purse, model = self.purse, run.state.conversation.model
        max_output, reserved = await self._reserve(run)
        purse.cents, purse.unpriced = purse.cents + reserved, purse.unpriced or not model.rates
        purse.under_way.add(settled := asyncio.Event())
        try:
            reply = await super().complete(run, request.replace(max_output=max_output), on_text)
            if reply.usage and reply.usage.input_tokens:
                purse.cents += (budget.cost_cents(model, reply.usage) or 0) - reserved
            return reply
        except ModelError as error:
            purse.cents -= 0 if error.billed else reserved
            raise
        finally:
            purse.under_way.remove(settled)
            settled.set()

    async def _reserve(self, run: Run) -> tuple[int, float]:
        purse, wanted, model = self.purse, run.state.request, run.state.conversation.model
        assert wanted
        while True:
            try:
                intent = budget.afford(wanted, model, purse.ceiling, Spent(cents=purse.cents))
                if intent.max_output == wanted.max_output or not purse.under_way:
                    return intent.max_output, intent.max_cents or 0
            except Stop:
                if not purse.under_way:
                    self.went_short = True
                    raise ModelError(EMPTY) from None  # unlike a Stop, it is on record as unbilled
            # Most of another request's reservation will come back.
            await next(iter(purse.under_way)).wait()
