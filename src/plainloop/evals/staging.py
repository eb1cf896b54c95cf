"""The world of an evaluation: the model is real, and a script answers for tools and people."""

import copy
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any

import msgspec
from msgspec import UNSET

from plainloop.agent import Agent
from plainloop.errors import ToolError
from plainloop.evals.cases import ListedCall
from plainloop.evals.isolation import as_returned
from plainloop.evals.recall import like_memory
from plainloop.evals.script import Script
from plainloop.evals.shared_budget import PaidRehearsal, SharedBudget
from plainloop.events import Asked, CallStarted, Decided, Event, Recalled, Remembered
from plainloop.execute import finish
from plainloop.extensions.subagents import Delegate
from plainloop.journal import open_journal
from plainloop.mailbox import TIME_IS_UP
from plainloop.memory import Memory
from plainloop.messages import Reply, Request
from plainloop.protocols import Journal, OnText
from plainloop.run import AnEvent, Run, RunConfig, ValidatedCall
from plainloop.runs.config import Host
from plainloop.runs.resume import Occasion, continue_run
from plainloop.runs.service import send_message
from plainloop.state import UNKNOWN, CallState, State
from plainloop.tools.context import Context, Wait
from plainloop.tools.render import render

RECORDED = "Accepted. The call was recorded, and has nothing to return."
DECIDER = "evaluation"
MAX_PAUSES = 1000  # in one turn

Leaves = Callable[[State, CallState], bool]  # whether a waiting call is left as it is


class Stage(PaidRehearsal):
    """Holds the runs of one conversation, in a journal of their own.

    Args:
        facts: All that a memory holds.
        writes: The write tools that really run, and only against these `deps`.
    """

    def __init__(
        self,
        agent: Agent,
        shared_budget: SharedBudget,
        script: Script,
        *,
        deps: Any = None,
        facts: Sequence[str] = (),
        writes: Collection[str] = (),
        journal: Journal | None = None,
    ) -> None:
        super().__init__(shared_budget)
        store = journal or open_journal(":memory:")
        agent = agent.replace(store=store, on_event=None, notify=None)
        self.agent = agent if deps is None else agent.replace(deps=lambda _: deps)
        self.host = Host(self)
        self.script = script
        self.events: list[Event] = []  # of all runs, in order
        self._deps = deps
        self._facts = facts
        self._writes = writes
        self._filled: set[int] = set()  # the memories that have been given the facts
        self._replies = 0  # under the present script
        self._unsent: list[str] = []  # messages that arrive after the latest reply's calls

    def use(self, script: Script) -> None:
        self.script = script
        self._replies = 0
        self._unsent = []

    # The effects.

    def adapt(self, config: RunConfig) -> RunConfig:
        return super().adapt(config)._replace(watchers=(self.events.append,))

    def new_memory(self, real: object) -> Memory:
        return like_memory(real)

    async def observe(
        self, run: Run, kind: type[AnEvent], look: Callable[[], Awaitable[AnEvent]]
    ) -> AnEvent:
        for key, memory in list(self.scratch_memories.items()):
            if self._facts and key not in self._filled:
                self._filled.add(key)
                await memory.aremember(self._facts, user=run.context.user)
        seen = await look()
        if isinstance(seen, Recalled) and run.state.resumed:
            # A run that is tried again from a step had its facts from the real memory.
            return seen.replace(forgotten=())
        return seen

    async def change(
        self, run: Run, kind: type[AnEvent], act: Callable[[], Awaitable[AnEvent]]
    ) -> AnEvent | None:
        return await act() if kind is Remembered else None  # the memory is a throwaway

    async def complete(self, run: Run, request: Request, on_text: OnText | None) -> Reply:
        reply = await super().complete(run, request, on_text)
        self._replies += 1
        messages = [each for each in self.script.checks.sends if each.step == self._replies]
        self._unsent += [each.text for each in messages if not each.after_calls]
        await self._send(run.top.state)
        self._unsent += [each.text for each in messages if each.after_calls]
        return reply

    async def _send(self, top: State) -> None:
        while self._unsent:
            await send_message(self.agent, top.id, self._unsent.pop(0), None)

    async def invoke(self, run: Run, call: ValidatedCall, context: Callable[[], Context]) -> Any:
        if call.call.id == next(reversed(run.state.open_calls), None):
            await self._send(run.top.state)
        listed = self.script.listing_for(run.state, call.state) or ListedCall(call.tool.name)
        if listed.result is not UNSET:
            return as_returned(call.tool, copy.deepcopy(listed.result))
        if listed.error and listed.error.endswith(UNKNOWN):  # a recorded doubt is one again
            raise TimeoutError
        if listed.error:
            raise ToolError(listed.error)
        if self._really_runs(run, call):
            return await super().invoke(run, call, context)
        if listed.delivered is not UNSET or listed.waits_for == "event":
            return Wait(f"{run.state.id}/{call.call.id}")
        return call.result(RECORDED)

    async def manage(
        self, run: Run, call: ValidatedCall, do: Callable[[], Awaitable[None]]
    ) -> None:
        """Let a sub-agent really run, unless the script gives its result."""
        is_new_task = isinstance(call.tool, Delegate) and not call.state.child
        listed = self.script.listing_for(run.state, call.state) if is_new_task else None
        if not listed or (listed.result is UNSET and not listed.error):
            await do()
            return
        text, is_json, _ = render(listed.error or listed.result)
        run.record(CallStarted(call.call.id, call.tool.name, "managed"))
        result = call.result(text, "failed" if listed.error else "ok", is_json=is_json)
        await finish(run, result.replace(untrusted=call.tool.untrusted))

    def _really_runs(self, run: Run, call: ValidatedCall) -> bool:
        if call.tool.name in self._writes:  # a sub-agent may have deps of its own, and real ones
            return run.context.deps is self._deps
        return call.tool.read_only and not call.state.asked

    # People, deliveries and the clock.

    async def settle(self, state: State, leaves: Callable[[State], Leaves] | None = None) -> State:
        """Decide what a run waits for as the script says, until it ends or has to stay waiting."""
        for _ in range(MAX_PAUSES):
            decided, has_news = [], False
            is_left = leaves(state) if leaves else None
            for prefix, holder, call in state.walk(open_only=True):
                if not (item := call.waiting) or (is_left and is_left(holder, call)):
                    continue
                listed = self.script.listing_for(holder, call) or ListedCall(call.call.name)
                if item.kind in ("event", "timer"):
                    has_news |= await self._end_wait(item, listed)
                elif decision := self._decide(item, listed):
                    decided.append(decision.replace(id=prefix + item.id, by=DECIDER))
            if not any(each.verdict == "approved" for each in decided):  # no call is yet to run
                await self._send(state)
            if not (decided or has_news):
                break
            state = await self.resume(state.id, *decided)
            if state.ended and state.ended.outcome != "pending":
                break
        return state

    async def resume(self, run_id: str, *decided: Decided) -> State:
        occasion = Occasion(decided, deps=self._deps, only_for_news=True)
        return await continue_run(self.agent, run_id, self.host, occasion)

    def _decide(self, item: Asked, listed: ListedCall) -> Decided | None:
        if item.kind == "question":
            answer = self.script.next_answer()
            return None if answer is None else Decided("", "settled", text=answer, is_json=False)
        if item.kind == "in_doubt":  # a write that really ran is never run again
            return Decided("", "denied")
        if listed.waits_for == item.approver:
            return None
        if listed.denied is not None and listed.denied_by in (None, item.approver):
            return Decided("", "denied", text=listed.denied)
        return Decided("", "approved", arguments=listed.corrected)

    async def _end_wait(self, item: Asked, listed: ListedCall) -> bool:
        """Deliver the listed value, or else let the wait's time pass, if it has one."""
        value = listed.result if listed.delivered is UNSET else listed.delivered
        if value is not UNSET:
            body = msgspec.json.encode(value).decode()
        elif listed.waits_for != "event" and (item.due is not None or listed.error):
            body = TIME_IS_UP
        else:
            return False
        await self.agent.journal.deliver(item.key, body)
        return True
