"""One money ceiling over all the runs of an evaluation, checked before each request."""

from plainloop import budget
from plainloop.errors import Stop
from plainloop.evals.isolation import Rehearsal
from plainloop.events import Budget, Requested
from plainloop.extensions.subagents import NO_LIMIT
from plainloop.messages import ModelInfo, Usage
from plainloop.protocols import ChatModel
from plainloop.run import Extension, Run, RunConfig
from plainloop.state import Spent

OUT_OF_MONEY = "The evaluation reached its money ceiling: raise max_cost_cents."
USUAL_INPUT_TOKENS = 2000


class SharedBudget:
    def __init__(self, max_cost_cents: float | None) -> None:
        default = NO_LIMIT.replace(max_cost_cents=Budget().max_cost_cents)
        self.ceiling = budget.with_limits(default, {"max_cost_cents": max_cost_cents})
        self.cents = 0.0  # the most that can have been spent
        self.unpriced = False
        self.was_reached = False
        self._dearest = 0.0  # the most that one request reserves
        self._reservations = budget.Reservations()
        self._reserved: dict[tuple[Run, str], float] = {}  # by run and ticket

    def covers(self, requests: int) -> bool:
        return self.cents + requests * self._dearest <= self.ceiling.max_cost_cents

    async def prepare(self, model: ChatModel) -> ModelInfo:
        """Get a model ready, or raise SetupError if the ceiling cannot be held on it."""
        info = await model.prepare()
        budget.require_price(self.ceiling, info)
        usual = info.cost_cents(Usage(USUAL_INPUT_TOKENS, info.max_output), assumed=True)
        self._dearest = max(self._dearest, usual or 0)
        return info

    async def reserve(self, run: Run, wanted: Requested) -> Requested:
        """Cut a request to the money that is left and hold that, or raise Stop."""
        model = wanted.model or run.state.conversation.model
        holder = run, wanted.ticket

        def cut(request: Requested) -> Requested:
            spent = Spent(bound_cents=self.cents + sum(self._reserved.values()))
            return budget.fit_cost(request, model, self.ceiling, spent)

        try:
            granted = await self._reservations.fit(wanted, cut)
        except Stop:
            self.was_reached = True
            raise Stop(OUT_OF_MONEY, "quota") from None
        self._reserved[holder] = granted.max_cents or 0
        self._reservations.hold(holder)
        self._dearest = max(self._dearest, self._reserved[holder])
        self.unpriced |= not model.rates
        return granted

    def settle(self, run: Run, request: Requested, cents: float) -> None:
        holder = run, request.ticket
        reserved = self._reserved.pop(holder, None)
        if reserved is not None:
            was_cut_off = run.state.request and not request.ticket
            self.cents += reserved if was_cut_off else cents
            self._reservations.release(holder)


class _Payer(Extension[None]):
    inherited = True

    def __init__(self, shared_budget: SharedBudget) -> None:
        self.shared_budget = shared_budget
        self.went_short = False

    async def reserve(self, run: Run, request: Requested) -> Requested:
        try:
            return await self.shared_budget.reserve(run, request)
        except Stop:
            self.went_short = True
            raise

    async def settle(self, run: Run, request: Requested, cents: float) -> None:
        self.shared_budget.settle(run, request, cents)


class PaidRehearsal(Rehearsal):
    """A rehearsal whose requests are real, and are paid from a shared budget."""

    def __init__(self, shared_budget: SharedBudget) -> None:
        super().__init__()
        self._payer = _Payer(shared_budget)

    @property
    def went_short(self) -> bool:
        return self._payer.went_short

    def adapt(self, config: RunConfig) -> RunConfig:
        config = super().adapt(config)
        others = [each for each in config.extensions if each is not self._payer]
        return config._replace(extensions=(*others, self._payer))

    async def prepare(self, model: ChatModel, run: Run | None) -> ModelInfo:
        return await self._payer.shared_budget.prepare(model)
