"""One money ceiling over all the runs of an evaluation, checked before each request."""

from plainloop import budget
from plainloop.errors import ModelError, Stop
from plainloop.events import Budget, Requested
from plainloop.extensions.subagents import NO_LIMIT
from plainloop.messages import ModelInfo, Reply, Request, Usage
from plainloop.protocols import ChatModel, OnText
from plainloop.run import Effects, Run
from plainloop.state import Spent

EMPTY = "The evaluation reached its money ceiling: raise max_cost_cents."
USUAL_INPUT_TOKENS = 2000


class SharedBudget:
    def __init__(self, max_cost_cents: float | None) -> None:
        default = NO_LIMIT.replace(max_cost_cents=Budget().max_cost_cents)
        self.ceiling = budget.with_limits(default, {"max_cost_cents": max_cost_cents})
        self.cents = 0.0  # spent
        self.dearest = 0.0  # the most that one request reserves
        self.unpriced = False
        self.reservations, self.held = budget.Reservations(), dict[Run, float]()

    def covers(self, requests: int) -> bool:
        return self.cents + requests * self.dearest <= self.ceiling.max_cost_cents

    async def prepare(self, model: ChatModel) -> ModelInfo:
        info = await model.prepare()
        budget.require_price(self.ceiling, info)
        usual = info.cost_cents(Usage(USUAL_INPUT_TOKENS, info.max_output), assumed=True)
        self.dearest = max(self.dearest, usual or 0)
        return info


class Paying(Effects):
    """The effects of one run, which pays from a shared purse."""

    is_rehearsal = True

    def __init__(self, purse: SharedBudget) -> None:
        self.purse = purse
        self.went_short = False

    async def prepare(self, model: ChatModel, run: Run | None) -> ModelInfo:
        return await self.purse.prepare(model)

    async def complete(self, run: Run, request: Request, on_text: OnText | None) -> Reply:
        purse, model = self.purse, run.state.conversation.model
        intent = await self._reserve(run)
        purse.held[run] = cents = intent.max_cents or 0
        purse.dearest = max(purse.dearest, cents)
        purse.unpriced |= not model.rates
        purse.reservations.hold(run)
        try:
            capped = request.replace(max_output=intent.max_output)
            reply = await super().complete(run, capped, on_text)
            if reply.usage and reply.usage.input_tokens:
                cents = model.cost_cents(reply.usage, assumed=True) or 0
            return reply
        except ModelError as error:
            cents = cents if error.billed else 0
            raise
        finally:
            purse.cents += cents
            del purse.held[run]
            purse.reservations.release(run)

    async def _reserve(self, run: Run) -> Requested:
        purse, wanted, model = self.purse, run.state.request, run.state.conversation.model
        assert wanted

        def cut(intent: Requested) -> Requested:
            spent = Spent(bound_cents=purse.cents + sum(purse.held.values()))
            return budget.fit_cost(intent, model, purse.ceiling, spent)

        try:
            return await purse.reservations.fit(wanted, cut)
        except Stop:
            self.went_short = True
            raise ModelError(
                EMPTY, blames_prompt=False
            ) from None  # unlike a Stop, it is on record as unbilled
