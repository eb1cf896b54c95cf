"""From an agent's definition to one run's config. A mistake in set-up raises before any request."""

import inspect
import os
import typing
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import msgspec

from plainloop._util.aio import call_either
from plainloop._util.text import encodable
from plainloop.budget import Limits, require_price
from plainloop.errors import SetupError
from plainloop.events import Budget
from plainloop.execute import ManagedTool
from plainloop.guards import Guards, as_guards
from plainloop.messages import ToolSpec
from plainloop.prompt import Instructions
from plainloop.protocols import ChatModel, Journal, Stream
from plainloop.run import Effects, Extension, OnEvent, Run, RunConfig
from plainloop.runs.builtin import ESCALATE, READ_RESULT
from plainloop.tools.client import ClientTool
from plainloop.tools.context import Context
from plainloop.tools.schema import Output
from plainloop.tools.sources import offer_of
from plainloop.tools.tool import HasTool, Tool, ToolSource, tool
from plainloop.tools.toolset import Toolset

T = TypeVar("T")
PerRun = Callable[[Context], Awaitable[T] | T]
Tools = Iterable[Callable[..., Any] | Tool | ToolSource | HasTool]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TYPING = typing.__file__  # `Agent[Deps, Output](...)` calls through it


class Host(NamedTuple):
    """Where a run takes place: in a program, a server, a worker, a replay or an evaluation."""

    effects: Effects = Effects()
    stream: Stream | None = None
    served: bool = False  # as in Started
    is_worker: bool = False  # a run that it takes up belongs to the workers from then on


@dataclass(eq=False, kw_only=True, repr=False)
class Definition:
    """What an agent is. `Agent` adds the methods that run it."""

    name: str
    journal: Journal
    origin: str = ""  # as in Started
    description: str = ""
    model: ChatModel | None = None
    default_model: ChatModel | None = None  # the one from the environment, if `model` is that
    needs_model: bool = True
    instructions: str | Instructions | PerRun[str | Instructions] = ""
    tools: list[Tool | ToolSource] | PerRun[Tools] = field(default_factory=list)
    output: Output | None = None
    extensions: Sequence[Extension[Any]] = ()
    deps: Any = None
    guard: Guards | None = None
    on_event: OnEvent | None = None
    notify: OnEvent | None = None
    parallel: bool = True
    approve_writes: bool = False
    limits: Limits = field(default_factory=Limits)  # those that were given
    budget: Budget = field(default_factory=Budget)
    fixed_toolset: Toolset | None = None  # if it is the same for every run
    members: "dict[str, Definition]" = field(default_factory=dict)  # seen among its tools so far

    def __post_init__(self) -> None:
        """Build at once what does not vary by run, so that a mistake in it shows at once."""
        listed = [] if callable(self.tools) else self.tools
        fixed = [each for each in listed if isinstance(each, Tool)]
        toolset = self._toolset("" if callable(self.instructions) else self.instructions, fixed, {})
        varies = callable(self.instructions) or callable(self.tools) or len(fixed) < len(listed)
        self.fixed_toolset = None if varies else toolset
        if self.guard is not None:
            as_guards(self.guard)
        for name, given in (("notify", self.notify), ("on_event", self.on_event)):
            if not (given is None or callable(given)):
                raise SetupError(f"{name} must be a function that takes an event.")

    @property
    def own_model(self) -> ChatModel | None:
        """Return the model, unless it is the environment's: a parent's comes before that."""
        return None if self.model is self.default_model else self.model

    async def toolset(self, context: Context) -> Toolset:
        """Gather the instructions and tools for one run."""
        if self.fixed_toolset:
            return self.fixed_toolset
        tools: list[Tool] = []
        from_sources: dict[str, str] = {}
        for each in map(as_tool, await _for_this_run(self.tools, context)):
            if isinstance(each, Tool):
                tools.append(each)
            else:
                offer = await offer_of(each, context)
                tools += offer.tools
                from_sources |= offer.instructions
        return self._toolset(await _for_this_run(self.instructions, context), tools, from_sources)

    async def aclose(self) -> None:
        """Release connections. The agent opens them again if it is used."""
        tools = [] if callable(self.tools) else self.tools
        for part in (self.model, *tools, *self.extensions, self.journal):
            if close := getattr(part, "aclose", None):
                await close()

    def _toolset(self, given: object, tools: list[Tool], more: dict[str, str]) -> Toolset:
        if isinstance(given, str):
            given = Instructions(encodable(given)) if given else Instructions()
        if not isinstance(given, Instructions):
            raise SetupError(f"instructions must be text or Instructions, not {given!r}.")
        instructions = given.parts(self.output.schema if self.output else None)
        for extension in self.extensions:
            instructions |= extension.instructions
            tools = [*tools, *map(tool, extension.tools)]
        # Listed from the first step, since adding a tool later would change the prompt's prefix.
        tools = [*tools, ESCALATE, READ_RESULT] if tools else [ESCALATE]
        toolset = Toolset(instructions | more, tools, self.output, parallel=self.parallel)
        self.members.update({member.name: member for member in members_of(toolset)})
        return toolset


class AgentTool(ManagedTool):
    """A tool that stands for another agent."""

    agent: Definition


def members_of(toolset: Toolset | None) -> list[Definition]:
    """List the agents among a run's tools."""
    tools = toolset.tools.values() if toolset else ()
    return [each.agent for each in tools if isinstance(each, AgentTool)]


def as_tool(given: Any) -> Tool | ToolSource:
    return given if isinstance(given, ToolSource) else tool(given)


def calling_file() -> str:
    """Name the nearest file outside plainloop that is on the stack."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith((_PACKAGE, _TYPING)):
        frame = frame.f_back
    return encodable(os.path.basename(frame.f_code.co_filename)) if frame else ""


async def config_for(agent: Definition, context: Context, budget: Budget, host: Host) -> RunConfig:
    if context.deps is None and agent.deps is not None:
        context = await with_deps(agent, context)
    toolset = await agent.toolset(context)
    await check_models(agent, toolset, budget, host.effects)
    guards = () if agent.guard is None else as_guards(agent.guard)
    config = idle_config(agent, host)._replace(
        context=context,
        toolset=toolset,
        model=agent.model,
        extensions=(*agent.extensions, *toolset.extensions),
        guards=guards,
        first_guards=len(guards),
        approve_writes=agent.approve_writes,
    )
    return host.effects.adapt(config)


def with_client_tools(config: RunConfig, specs: tuple[ToolSpec, ...]) -> RunConfig:
    """Add the tools of the user's client. None can take the place of one of the agent's."""
    added = [ClientTool(spec) for spec in specs if spec.name not in config.toolset.tools]
    return config._replace(toolset=config.toolset.plus(*added)) if added else config


async def joined_config(agent: Definition, above: RunConfig, run_id: str) -> RunConfig:
    """Configure an agent under another, whose store, guards and gate reach down to it."""
    context = msgspec.structs.replace(above.context, run_id=run_id)
    if agent.deps is not None:
        context = await with_deps(agent, context)
    guards = () if agent.guard is None else as_guards(agent.guard)
    watchers = () if agent.on_event is None else (agent.on_event,)
    inherited = [extension for extension in above.extensions if extension.inherited]
    toolset = await agent.toolset(context)
    config = above._replace(
        context=context,
        toolset=toolset,
        model=agent.own_model or above.model or agent.model,
        extensions=_joined([*agent.extensions, *toolset.extensions], inherited),
        guards=_joined(guards, above.guards),
        watchers=_joined(watchers, above.watchers),
        approve_writes=agent.approve_writes or above.approve_writes,
    )
    return above.effects.adapt(config)


def under(parent: Run, call_id: str, config: RunConfig) -> RunConfig:
    """Make a config that of the sub-agent which one of the parent's calls stands for."""
    return config._replace(parent=parent, prefix=f"{parent.config.prefix}{call_id}/")


_NO_TOOLS = Toolset()


def idle_config(agent: Definition, host: Host | None = None) -> RunConfig:
    """Configure just enough to record events for a run that is not going to do anything."""
    host = host or Host()
    return RunConfig(
        journal=agent.journal,
        context=Context(""),
        toolset=_NO_TOOLS,
        watchers=() if agent.on_event is None else (agent.on_event,),
        notifies=agent.notify is not None,
        effects=host.effects,
        stream=host.stream,
    )


def idle_copy(config: RunConfig) -> RunConfig:
    """Derive an idle config from that of a run at work."""
    return RunConfig(
        journal=config.journal,
        context=config.context,
        toolset=_NO_TOOLS,
        guards=config.guards,
        first_guards=config.first_guards,
        watchers=config.watchers,
        notifies=config.notifies,
    )


async def check_models(
    agent: Definition,
    toolset: Toolset | None = None,
    budget: Budget | None = None,
    effects: Effects | None = None,
    inherited: ChatModel | None = None,
) -> None:
    """Raise SetupError if the agent, or one that works for it, lacks a model, a key or a price."""
    budget, effects = budget or agent.budget, effects or Effects()
    model = agent.own_model if inherited else agent.model
    if not (model or inherited) and agent.needs_model:
        raise SetupError('No model is chosen: pass Agent("local"), or set PLAINLOOP_MODEL.')
    for each in with_fallbacks(model):
        require_price(budget, await effects.prepare(each, None))
    for member in members_of(toolset or agent.fixed_toolset):
        await check_models(member, None, budget, effects, inherited=agent.model or inherited)


async def check_user(agent: Definition, user: str | None) -> None:
    """Let the extensions of the agent, and of those that work for it, refuse to start a run."""
    for extension in agent.extensions:
        await extension.check_start(user)
    for member in members_of(agent.fixed_toolset):
        await check_user(member, user)


async def with_deps(agent: Definition, context: Context) -> Context:
    return msgspec.structs.replace(context, deps=await _for_this_run(agent.deps, context.user))


async def _for_this_run(given: Any, argument: object) -> Any:
    """Call a function of the user's, on a thread if it blocks; or take a value as it is."""
    return await call_either(given, argument) if callable(given) else given


def _joined(own: Iterable[T], above: Sequence[T]) -> tuple[T, ...]:
    return (*(each for each in own if each not in above), *above)


def with_fallbacks(model: ChatModel | None) -> Iterator[ChatModel]:
    while model:
        yield model
        model = getattr(model, "fallback", None)
