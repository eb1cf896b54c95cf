"""An agent as a tool of another. It runs the same loop, with its own journal, on one budget."""

import hashlib
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

from plainloop import gate
from plainloop._util.redaction import describe
from plainloop.budget import with_limits
from plainloop.errors import Reason, SetupError, Stop
from plainloop.events import Budget, CallFinished, CallStarted, Goal, Started
from plainloop.execute import finish
from plainloop.messages import Message
from plainloop.prompt import Conversation
from plainloop.run import Run, RunConfig
from plainloop.runs import summary, wiring
from plainloop.runs.drive import run_to_end
from plainloop.runs.load import claimed
from plainloop.runs.resume import reopen
from plainloop.runs.start import begin, screen_goal, work
from plainloop.state import CallState, State
from plainloop.tools.builtin import ManagedTool
from plainloop.tools.render import render

if TYPE_CHECKING:
    from plainloop.agent import Agent

MAX_DEPTH = 8
NO_LIMIT = Budget(10**15, 1e15, 10**15, 1e9)  # of its own: those above it still hold


def _takes(
    task: Annotated[str, "What to do, with all the facts needed. It sees nothing else."],
) -> None:
    """The interface of every sub-agent."""


class Delegate(ManagedTool):
    agent: "Agent"
    passes_on: tuple[Reason, ...] = ("guard", "cancelled")  # any other is a failed result

    def __init__(self, agent: "Agent") -> None:
        about = agent.description or f"Hand a task to the {agent.name} agent."
        super().__init__(agent.name, about, None, _takes)
        self.agent = agent
        tools = agent.fixed_toolset.tools.values() if agent.fixed_toolset else None
        self.read_only = tools is not None and all(
            t.read_only or (isinstance(t, ManagedTool) and not isinstance(t, Delegate))
            for t in tools
        )

    @cached_property
    def budget(self) -> Budget:
        return with_limits(NO_LIMIT, self.agent.limits)

    def briefing(self, run: Run, arguments: dict[str, Any]) -> tuple[Goal, tuple[Message, ...]]:
        """All that the sub-agent is told: its goal, and the messages before it."""
        return Goal(arguments["task"]), ()

    async def aclose(self) -> None:
        await self.agent.aclose()

    async def perform(self, run: Run, progress: CallState, arguments: dict[str, Any]) -> None:
        if len(run.above) >= MAX_DEPTH:
            run.record(
                gate.close(progress, f"Agents nest at most {MAX_DEPTH} deep. Do it yourself.")
            )
            return
        call = progress.call
        child_id = hashlib.sha256(f"{run.state.id} {call.id}".encode()).hexdigest()[:16]
        try:
            config = await wiring.for_child(self.agent, child_id, run)
            if config.model is None and self.agent.needs_model:
                raise SetupError(f"Give the agent {self.name} a model.")
        except Exception as error:  # the run has begun, so this must end in a result
            raise Stop(f"{self.name} cannot start: {describe(error)}", "model_error") from error
        run.record(CallStarted(call.id, self.name, "managed", child=child_id))
        await run.commit()
        if progress.child:
            stop = await self._go_on(run, progress, config)
        else:
            stop = await self._start(run, progress, config, arguments)

        child = progress.child
        assert child and child.ended
        if stop and self._must_stop_too(child, stop):
            raise stop
        if child.waits():
            return
        result = CallFinished(call.id, self.name, child.answer, untrusted=self.untrusted)
        if child.ended.outcome != "done":
            result = result.replace(
                status="failed", text=f"It gave up.\n{summary.for_a_model(child)}"
            )
        elif output := self.agent.output:
            text, is_json, _ = render(output.parse(child.answer))
            result = result.replace(text=text, is_json=is_json)
        await finish(run, gate.as_result_of(child, result))

    async def _start(
        self, run: Run, progress: CallState, config: RunConfig, arguments: dict[str, Any]
    ) -> Stop | None:
        above = run.state
        goal, history = self.briefing(run, arguments)
        started = Started(
            self.agent.name,
            self.budget.replace(needs_price=self.budget.needs_price or above.budget.needs_price),
            above.started.user,
            history=history,
            parent=above.id,
            untrusted=above.conversation.untrusted,
        )
        screened = await screen_goal(config, goal)
        child = begin(started, screened, config, Conversation())
        above.adopt(progress, child.state)
        try:
            return await work(self.agent, child, screened)
        finally:
            await config.journal.release(child.state.id)

    async def _go_on(self, run: Run, progress: CallState, config: RunConfig) -> Stop | None:
        async with claimed(config.journal, config.context.run_id) as state:
            run.state.adopt(progress, state)
            if state.is_final:
                return None
            child = Run(state, config)
            # No one can raise a sub-agent's own time limit, so it starts afresh.
            budget = state.budget.replace(max_seconds=state.seconds + self.budget.max_seconds)
            await reopen(child, budget, [])
            return await run_to_end(child, self.agent.think)

    def _must_stop_too(self, child: State, stop: Stop) -> bool:
        """Then the call stays open, and the sub-agent goes on in place when the run resumes."""
        shared_ceiling = stop.run_id not in (None, child.id)
        return shared_ceiling or stop.reason in self.passes_on
