"""Running one case: the model is real, and nothing that it asks for changes the world."""

import copy
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import UNSET

from plainloop.agent import Agent
from plainloop.errors import ToolError
from plainloop.evals import matching
from plainloop.evals.cases import Case, ListedCall
from plainloop.evals.isolation import as_returned, forgetful_memory, isolated
from plainloop.evals.purse import Paying, SharedBudget
from plainloop.evals.recall import scratch_memory
from plainloop.events import CallFinished, CallStarted, Event
from plainloop.execute import finish
from plainloop.extensions.subagents import Delegate
from plainloop.journal import open_journal
from plainloop.messages import Call
from plainloop.run import Run, ValidatedCall
from plainloop.runs.config import Host
from plainloop.runs.resume import continue_run, occasion_of
from plainloop.runs.start import RunOptions, start_run
from plainloop.state import CallState, State
from plainloop.tools.context import Context
from plainloop.tools.render import render
from plainloop.tools.tool import Tool

RECORDED = "Accepted. The call was recorded, and has nothing to return."


class Stage(Paying):
    def __init__(self, case: Case, purse: SharedBudget, tools: dict[str, Tool]) -> None:
        super().__init__(purse)
        self.case, self.tools = case, tools
        self.events: list[Event] = []
        # A call is answered by the listing that says most about it, and by each listing in turn.
        self._endings = sorted(
            (c for c in case.calls if c.endings), key=lambda c: -len(c.arguments)
        )
        self._used: set[int] = set()

    async def play(self, agent: Agent, deps: Any) -> State:
        case, journal = self.case, open_journal(":memory:")
        staged = isolated(agent, wrap_member=self._member, journal=journal)
        staged.on_event = self.events.append
        host = Host(self)
        options = RunOptions(history=case.history, user=case.user, deps=deps)
        state = await start_run(staged, case.goal, host, options)
        while state.waits() and (decisions := self._decide(state)):
            occasion = occasion_of(state.id, {"by": "evaluation", "deps": deps, **decisions})  # type: ignore[typeddict-item]
            state = await continue_run(staged, state.id, host, occasion)
        return state

    def unmade(self, state: State) -> list[ListedCall]:
        made = [p.call for *_, p in state.walk() if matching.was_made(p)]
        return matching.unmade(self.case.calls, [(c, self.tools.get(c.name)) for c in made])

    def _decide(self, state: State) -> dict[str, Any] | None:
        """Approving is safe here, since a call that needed approval never really runs."""
        if self.case.outcome == "pending" and not self.unmade(state):
            return None
        approve, deny = [], {}
        for prefix, _, progress in state.walk(open_only=True):
            if (asked := progress.waiting) and asked.kind in ("approval", "in_doubt"):
                listed = self._listing(progress.call, use=False)
                if listed and listed.denied is not None:
                    deny[prefix + asked.id] = listed.denied
                    self._listing(progress.call)
                else:
                    approve.append(prefix + asked.id)
        return {"approve": approve, "deny": deny} if approve or deny else None

    def _listing(self, call: Call, *, use: bool = True) -> ListedCall | None:
        tool = self.tools.get(call.name)
        numbers = range(len(self._endings))
        unused = (n for n in numbers if n not in self._used)
        for number in itertools.chain(unused, sorted(self._used, reverse=True)):
            if matching.matches(self._endings[number], call, tool):
                if use:
                    self._used.add(number)
                return self._endings[number]
        return None

    async def invoke(self, run: Run, job: ValidatedCall, context: Callable[[], Context]) -> Any:
        listed = self._listing(job.call)
        if listed and listed.result is not UNSET:
            return as_returned(job.tool, copy.deepcopy(listed.result))
        if listed and listed.error:
            raise ToolError(listed.error)
        if job.tool.read_only and not job.state.asked:
            return await super().invoke(run, job, context)
        return job.result(RECORDED)

    def _member(self, member: Delegate) -> Tool:
        """A sub-agent really runs, unless the case gives its result."""
        really = copy.copy(member).perform

        async def perform(run: Run, progress: CallState, arguments: dict[str, Any]) -> None:
            listed = None if progress.child else self._listing(progress.call)
            if not listed or listed.denied is not None:
                return await really(run, progress, arguments)
            text, is_json, _ = render(listed.error or listed.result)
            run.record(CallStarted(progress.call.id, member.name, "managed"))
            result = CallFinished(
                progress.call.id, member.name, text, "failed" if listed.error else "ok"
            )
            return await finish(run, result.replace(is_json=is_json, untrusted=member.untrusted))

        vars(member)["perform"] = perform
        return member

    def memory(self, run: Run, memory: Any) -> Any:
        async def recall() -> Iterable[object]:
            assert run.state.goal
            async with scratch_memory(memory, self.case.facts) as scratch:
                return await scratch.arelevant(run.state.goal.text)

        return forgetful_memory(recall)
