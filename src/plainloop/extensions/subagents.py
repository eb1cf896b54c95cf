"""An agent as a tool of another. It runs the same loop, with its own journal, on one budget."""

import hashlib
from functools import cached_property
from typing import Annotated, Any

from plainloop._util.redaction import describe
from plainloop.budget import check_time, with_limits
from plainloop.errors import Reason, SetupError, Stop
from plainloop.events import Budget, CallFinished, CallStarted, Goal, Started
from plainloop.execute import ManagedTool, finish
from plainloop.gate import closing_result
from plainloop.guards import apply_guards
from plainloop.messages import Call, Message
from plainloop.prompt import Conversation
from plainloop.run import Run, RunConfig
from plainloop.runs.config import AgentTool, Definition, joined_config, under
from plainloop.runs.drive import begin, end_run, record_setup, resumption, run_to_end, stopped_by
from plainloop.runs.handoff import after_handoffs_in
from plainloop.runs.load import claimed
from plainloop.runs.summary import for_a_model
from plainloop.state import CallState, State
from plainloop.tools.render import render

MAX_DEPTH = 8
NO_LIMIT = Budget(10**15, 1e15, 10**15, 1e9)  # of its own: those above it still hold


def _takes(
    run: Run,
    call: Call,
    task: Annotated[str, "What to do, with all the facts needed. It sees nothing else."],
) -> None:
    """Stand for the interface of every sub-agent."""


class Delegate(AgentTool):
    passes_on: tuple[Reason, ...] = ("guard", "cancelled", "quota")  # any other is a failed result

    def __init__(self, agent: Definition) -> None:
        about = agent.description or f"Hand a task to the {agent.name} agent."
        super().__init__(agent.name, about, None, _takes)
        self.agent = agent
        tools = agent.fixed_toolset.tools.values() if agent.fixed_toolset else None
        self.read_only = tools is not None and all(
            each.read_only or (isinstance(each, ManagedTool) and not isinstance(each, AgentTool))
            for each in tools
        )

    @cached_property
    def budget(self) -> Budget:
        return with_limits(NO_LIMIT, self.agent.limits)

    def briefing(self, run: Run, arguments: dict[str, Any]) -> tuple[Goal, tuple[Message, ...]]:
        """Return all that the sub-agent is told: its goal, and the messages before it."""
        return Goal(arguments["task"]), ()

    async def guarded(self, goal: Goal, config: RunConfig) -> Goal:
        return await apply_guards(config.guards, goal, config.context)

    async def aclose(self) -> None:
        await self.agent.aclose()

    async def perform(self, run: Run, call: CallState, arguments: dict[str, Any]) -> None:
        if len(run.above) >= MAX_DEPTH:
            run.record(
                closing_result(call, f"Agents nest at most {MAX_DEPTH} deep. Do it yourself.")
            )
            return
        config = await self._config(run, call)
        run.record(CallStarted(call.call.id, self.name, "managed", child=config.context.run_id))
        await run.commit()
        await self.work(run, call, config, arguments)

    async def work(
        self, run: Run, call: CallState, config: RunConfig, arguments: dict[str, Any]
    ) -> None:
        """Start the child run or go on with it, until it ends or waits."""
        if call.child:
            child, stop = await self._go_on(run, call, config)
        else:
            child, stop = await self._start(run, call, config, arguments)

        # The call stays open for a shared ceiling, and the sub-agent goes on in place on a resume.
        if stop and (stop.run_id not in (None, child.state.id) or stop.reason in self.passes_on):
            raise stop
        for each in (run, *run.above) if stop and stop.reason == "time" else ():
            check_time(each.state.budget, each.seconds)
        if not child.state.waits() or child.state.closed:
            await finish(run, self.result(call, child))

    async def _config(self, run: Run, call: CallState) -> RunConfig:
        child_id = hashlib.sha256(f"{run.state.id} {call.call.id}".encode()).hexdigest()[:16]
        try:
            config = await joined_config(self.agent, run.config, child_id)
            if config.model is None and self.agent.needs_model:
                raise SetupError(f"Give the agent {self.name} a model.")
            config = under(run, call.call.id, config)
            return await after_handoffs_in(config, call.child) if call.child else config
        except Exception as error:  # the run has begun, so this must end in a result
            raise Stop(f"{self.name} cannot start: {describe(error)}", "model_error") from error

    async def _start(
        self, run: Run, call: CallState, config: RunConfig, arguments: dict[str, Any]
    ) -> tuple[Run, Stop | None]:
        above = run.state
        goal, history = self.briefing(run, arguments)
        started = Started(
            run_id=config.context.run_id,
            agent=self.agent.name,
            budget=self.budget,
            user=above.started.user,
            history=history,
            parent=above.id,
            untrusted=above.conversation.untrusted,
        )
        child = Run(State(started.replace(at=above.at), Conversation()), config)
        stop = None
        try:
            begin(child, started, await self.guarded(goal, config))
        except Stop as stopped:
            begin(child, started, None)
            stop = stopped
        above.adopt(call, child.state)
        try:
            if stop:
                await end_run(child, stopped_by(stop))
            return child, stop or await run_to_end(child)
        finally:
            await config.journal.release(child.state.id)

    async def _go_on(self, run: Run, call: CallState, config: RunConfig) -> tuple[Run, Stop | None]:
        async with claimed(config.journal, config.context.run_id) as state:
            run.state.adopt(call, state)
            child = Run(state, config)
            if state.is_final:
                return child, None
            # No one can raise a sub-agent's own time limit, so it starts afresh.
            budget = state.budget.replace(max_seconds=state.seconds + self.budget.max_seconds)
            child.record(resumption(state, budget))
            record_setup(child)
            await child.commit()
            return child, await run_to_end(child)

    def result(self, call: CallState, child: Run) -> CallFinished:
        """Make the call's result. Distrust comes back with it."""
        state = child.state
        untrusted = self.untrusted or state.conversation.untrusted
        result = CallFinished(call.call.id, self.name, state.answer, untrusted=untrusted)
        if not state.ended or state.ended.outcome != "done":
            return result.replace(status="failed", text=f"It gave up.\n{for_a_model(state)}")
        if output := child.toolset.output:
            text, is_json, _ = render(output.parse(state.answer))
            return result.replace(text=text, is_json=is_json)
        return result
