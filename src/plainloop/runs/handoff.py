"""Handing a conversation to another agent. The run stays the same, and changes its config."""

import contextlib
from typing import Any

from plainloop._util.redaction import describe
from plainloop.errors import SetupError, Stop
from plainloop.events import CallFinished, CallStarted, HandedOff, Started
from plainloop.run import Run, RunConfig
from plainloop.runs.builtin import READ_RESULT, Builtin
from plainloop.runs.config import AgentTool, Definition, joined_config
from plainloop.runs.drive import record_setup
from plainloop.state import CallState, State
from plainloop.tools.client import ClientTool
from plainloop.tools.tool import Tool
from plainloop.tools.toolset import Toolset

_NO_ARGUMENTS = {"type": "object", "properties": {}}


class Handoff(AgentTool):
    """The tool `transfer_to_<name>`: that agent takes over, and can hand the conversation back."""

    def __init__(self, agent: Definition) -> None:
        if not isinstance(agent, Definition) or not agent.needs_model:
            raise SetupError("Handoff takes an Agent. A flow can be listed in tools as it is.")
        if agent.origin:
            raise SetupError("Give the agent in a Handoff a name, as in Agent(name='billing').")
        about = f"Hand the conversation over to the {agent.name} agent. {agent.description}"
        super().__init__(f"transfer_to_{agent.name}", about.strip(), _NO_ARGUMENTS, _unused)
        self.agent = agent

    async def aclose(self) -> None:
        await self.agent.aclose()

    async def perform(self, run: Run, call: CallState, arguments: dict[str, Any]) -> None:
        if back := _way_back(run.toolset, self.name):
            await back.perform(run, call, arguments)
            return
        handoffs = run.state.conversation.handoffs or (run.state.started.agent,)
        try:
            config = await _handed_over(run.config, handoffs[-1], self.agent)
        except Exception as error:
            raise Stop(
                f"{self.agent.name} cannot start: {describe(error)}", "model_error"
            ) from error
        await _switch(run, call, config, self.agent.name)


class _HandBack(Builtin):
    def __init__(self, name: str, config: RunConfig) -> None:
        about = f"Hand the conversation back to the {name} agent."
        super().__init__(f"transfer_to_{name}", about, _NO_ARGUMENTS, _unused)
        self._agent_name = name
        self.config = config

    async def perform(self, run: Run, call: CallState, arguments: dict[str, Any]) -> None:
        config = self.config._replace(toolset=_with_builtins_of(run.toolset, self.config.toolset))
        await _switch(run, call, config, self._agent_name)


def _way_back(toolset: Toolset, name: str) -> _HandBack | None:
    """Find the hand-back of this name among those of the agents that have had the conversation."""
    for each in toolset.tools.values():
        if isinstance(each, _HandBack):
            return each if each.name == name else _way_back(each.config.toolset, name)
    return None


async def after_handoffs(config: RunConfig, name: str, handoffs: tuple[str, ...]) -> RunConfig:
    """Follow the hand-offs from the agent of this name to the one that has the conversation."""
    if name not in handoffs:
        return config
    for following in handoffs[handoffs.index(name) + 1 :]:
        tools = [each for each in config.toolset.tools.values() if isinstance(each, Handoff)]
        agent = next((each.agent for each in tools if each.agent.name == following), None)
        if agent is None:
            raise SetupError(
                f"The conversation is with the agent {following}, to which {name} no longer has a "
                "Handoff: list it again, or start a new thread."
            )
        config = await _handed_over(config, name, agent)
        name = following
    return config


async def after_handoffs_in(config: RunConfig, state: State) -> RunConfig:
    """Follow the hand-offs of a run that goes on, and find the tools that its doubts may need."""
    name, calls = state.started.agent, state.calls.values()
    present = await after_handoffs(config, name, state.conversation.handoffs)
    may_run_again = [call for call in calls if call.in_doubt or call.reopened or call.child]
    if all(call.call.name in present.toolset.tools for call in may_run_again):
        return present
    chains = [event.handoffs for event in state.events if isinstance(event, Started | HandedOff)]
    former: dict[str, Tool] = {}
    for handoffs in dict.fromkeys(chains):
        with contextlib.suppress(SetupError):  # that agent is gone, or cannot start
            former |= (await after_handoffs(config, name, handoffs)).toolset.tools
    return present._replace(former_tools=former)


async def _handed_over(config: RunConfig, name: str, agent: Definition) -> RunConfig:
    joined = await joined_config(agent, config, config.context.run_id)
    back, own = _HandBack(name, config), joined.toolset
    tools = [each for each in own.listed.values() if each.name != back.name]
    toolset = Toolset(
        own.setup.instructions, [*tools, READ_RESULT, back], own.output, parallel=own.setup.parallel
    )
    return joined._replace(toolset=_with_builtins_of(config.toolset, toolset))


def _with_builtins_of(old: Toolset, new: Toolset) -> Toolset:
    """Keep the built-in tools that the conversation has gained, such as `withdraw`.

    The client's tools stay too, since the user is the same.
    """
    tools = old.tools.values()
    clients = [
        each for each in tools if isinstance(each, ClientTool) and each.name not in new.tools
    ]
    builtins = [each for each in tools if each.builtin and not isinstance(each, _HandBack)]
    return new.plus(*clients, *builtins)


async def _switch(run: Run, call: CallState, config: RunConfig, name: str) -> None:
    handoffs = run.state.conversation.handoffs or (run.state.started.agent,)
    handoffs = handoffs[: handoffs.index(name) + 1] if name in handoffs else (*handoffs, name)
    call_id, tool_name = call.call.id, call.call.name
    run.record(CallStarted(call_id, tool_name, "managed"))
    run.record(CallFinished(call_id, tool_name, f"The {name} agent takes over: you.", "runtime"))
    run.record(HandedOff(handoffs))
    joining = [each for each in config.extensions if each not in run.config.extensions]
    run.configure(config)
    record_setup(run)
    for extension in joining:
        await extension.before(run)


def _unused() -> None:
    """Stand in as a tool's function, since `perform` does the work."""
