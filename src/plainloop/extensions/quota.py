"""A money ceiling for each user, over all of their runs and processes: `Agent(quota=...)`.

Each user has one account in the store, which is changed only by compare-and-swap. A request
reserves its worst case there beforehand, and books what it can have cost afterwards.
"""

import asyncio
import math
import random
import time
from datetime import timedelta

import msgspec

from plainloop import budget
from plainloop._util.text import short_hash
from plainloop.errors import SetupError, Stop
from plainloop.events import Budget, Requested
from plainloop.run import Extension, Run
from plainloop.state import Spent

BUCKETS = 200  # spending is summed over this many parts of the period, so an account stays small


class _Account(msgspec.Struct):
    spent: dict[int, float] = {}  # cents, by the end of their bucket in milliseconds since 1970
    reserved: dict[str, float] = {}  # cents, by run and ticket


class Quota(Extension[None]):
    """At most `cents` for each user in any period of `per`. Runs with no user share one quota."""

    inherited = True

    def __init__(self, *, cents: float, per: timedelta) -> None:
        if isinstance(cents, bool) or not (isinstance(cents, int | float) and 0 <= cents < 1e15):
            raise SetupError(
                f"A quota's cents must be a finite number, zero or more, not {cents!r}."
            )
        if not isinstance(per, timedelta) or per <= timedelta(0):
            raise SetupError(f"A quota's per must be a timedelta above zero, not {per!r}.")
        self.cents = cents
        self.per = per

    async def reserve(self, run: Run, request: Requested) -> Requested:
        if self is not self._strictest(run):
            return request
        model = request.model or run.state.conversation.model
        journal, holder = run.config.journal, _holder(run, request)
        ceiling = Budget(max_cost_cents=self.cents, needs_price=True)
        if not (model.rates or model.assumed_rates):
            problem = f"The quota cannot be held, because the price of {model.name} is unknown"
            raise Stop(f"{problem}: pass Model(..., price=(input, output)).", "quota")
        if not (model.obeys_cap or model.output_limit):
            problem = f"The quota cannot be held, because {model.name} obeys no cap on its output"
            raise Stop(f"{problem} and its own maximum is unknown: choose another model.", "quota")
        await run.commit()  # so that others can see whether this run is alive
        while True:
            stored, account = await self._read(run)
            self._book(account, account.reserved.pop(holder, 0))  # a crash has left it
            used = Spent(bound_cents=sum(account.spent.values()) + sum(account.reserved.values()))
            try:
                granted = budget.fit_cost(request, model, ceiling, used)
            except Stop:
                granted = None
            # Most of a reservation comes back, so a request waits for that rather than be cut.
            if account.reserved and not (granted and granted.max_output == request.max_output):
                await self._wait_for_others(run, account)
                continue
            if not granted:
                problem = f"Another request could pass the user's quota of {self.cents:g} cents"
                raise Stop(f"{problem} in {self.per}.", "quota")
            account.reserved[holder] = granted.max_cents or 0
            if await journal.swap(self._name(run), stored, msgspec.json.encode(account).decode()):
                return granted

    async def settle(self, run: Run, request: Requested, cents: float) -> None:
        await self._close_reservation(run, _holder(run, request), cents)

    def _strictest(self, run: Run) -> "Quota":
        """Choose one of a team's quotas of this period, since they all use the same account."""
        quotas = [each for each in run.config.extensions if isinstance(each, Quota)]
        same_period = [each for each in quotas if each.per == self.per]
        return min(same_period, key=lambda each: each.cents, default=self)

    async def _wait_for_others(self, run: Run, account: _Account) -> None:
        await asyncio.sleep(random.uniform(0.01, 0.05))
        other = random.choice(list(account.reserved))
        run_id, _, ticket = other.partition(" ")
        is_older = ticket and not ticket.startswith(run.ticket_prefix)
        is_left_over = is_older and run_id == run.state.id  # from before a crash
        # Its request may have been billed in full.
        if is_left_over or not await run.config.journal.is_held(run_id):
            await self._close_reservation(run, other, None)

    async def _close_reservation(self, run: Run, holder: str, cents: float | None) -> None:
        while True:
            stored, account = await self._read(run)
            if holder not in account.reserved:
                return
            reserved = account.reserved.pop(holder)
            self._book(account, reserved if cents is None else cents)
            encoded = msgspec.json.encode(account).decode()
            if await run.config.journal.swap(self._name(run), stored, encoded):
                return

    async def _read(self, run: Run) -> tuple[str | None, _Account]:
        stored = await run.config.journal.get(self._name(run))
        account = msgspec.json.decode(stored or "{}", type=_Account)
        oldest = (time.time() - self.per.total_seconds()) * 1000
        account.spent = {end: cents for end, cents in account.spent.items() if end > oldest}
        return stored, account

    def _book(self, account: _Account, cents: float) -> None:
        width = self.per.total_seconds() * 1000 / BUCKETS
        end = math.ceil(math.ceil(time.time() * 1000 / width) * width)
        if cents:
            account.spent[end] = account.spent.get(end, 0) + cents

    def _name(self, run: Run) -> str:
        return "quota " + short_hash(repr((run.context.user, self.per.total_seconds())))


def _holder(run: Run, request: Requested) -> str:
    return f"{run.state.id} {request.ticket}".strip()
