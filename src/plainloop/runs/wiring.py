"""From an agent to the parts of one run. Any mistake in set-up raises here, before a request."""

from typing import TYPE_CHECKING, Any

from plainloop._util.aio import resolved
from plainloop.budget import require_price
from plainloop.effects import Effects
from plainloop.errors import SetupError
from plainloop.events import Budget
from plainloop.protocols import ChatModel, with_fallbacks
from plainloop.run import Run, RunConfig
from plainloop.runs.stream import EventStream
from plainloop.tools.tool import Context
from plainloop.tools.toolset import Toolset

if TYPE_CHECKING:
    from plainloop.agent import Agent


async def for_run(
    agent: "Agent", context: Context, budget: Budget, feed: EventStream | None
) -> RunConfig:
    if context.deps is None:
        context = Context(context.run_id, context.user, await _deps(agent, context.user))
    toolset = await agent.toolset(context)
    await _check(agent, toolset, None, context.user, budget, agent.effects)
    guards, watchers = _listed(agent.guard), _listed(agent.on_event)
    return RunConfig(
        agent.journal, context, toolset, agent.model, guards, watchers,
        agent.approve_writes, agent.effects, feed,
    )  # fmt: skip


async def for_child(agent: "Agent", run_id: str, parent: Run) -> RunConfig:
    """A sub-agent has its own tools. Its parent's store, guards and gate reach down to it."""
    above, user = parent.config, parent.context.user
    deps = parent.context.deps if agent.deps is None else await _deps(agent, user)
    context = Context(run_id, user, deps)
    return above._replace(
        context=context,
        toolset=await agent.toolset(context),
        model=agent.own_model or above.model or agent.model,
        guards=_listed(agent.guard, above.guards) + above.guards,
        watchers=_listed(agent.on_event, above.watchers) + above.watchers,
        approve_writes=agent.approve_writes or above.approve_writes,
        parent=parent,
    )


async def for_submitting(agent: "Agent", context: Context) -> RunConfig:
    await _check_user(agent, context.user)
    if agent.guard:
        context = Context(context.run_id, context.user, await _deps(agent, context.user))
    return idle(agent)._replace(context=context, guards=_listed(agent.guard))


def idle(agent: "Agent") -> RunConfig:
    """Enough to record events for a run that is not going to do anything."""
    return RunConfig(agent.journal, Context(""), Toolset(), watchers=_listed(agent.on_event))


async def check_models(agent: "Agent") -> None:
    """The part of the set-up that is the same whoever the user is."""
    await _check(agent, agent.fixed_toolset, None, "anyone", agent.budget, agent.effects)


async def _check(
    agent: "Agent",
    toolset: Toolset | None,
    inherited: ChatModel | None,
    user: str | None,
    budget: Budget,
    effects: Effects,
) -> None:
    model = agent.own_model if inherited else agent.model
    if not (model or inherited) and agent.needs_model:
        raise SetupError('No model is chosen: pass Agent("local"), or set PLAINLOOP_MODEL.')
    for each in with_fallbacks(model):
        require_price(budget, await effects.prepare(each, None))
    await _check_user(agent, user)
    for member in toolset.members if toolset else ():
        await _check(member, member.fixed_toolset, agent.model or inherited, user, budget, effects)


async def _check_user(agent: "Agent", user: str | None) -> None:
    if user is None and hasattr(agent.memory, "ahas_users") and await agent.memory.ahas_users():
        raise SetupError("This memory holds named users, so say whose run it is: user=, or --user.")


async def _deps(agent: "Agent", user: str | None) -> Any:
    return await resolved(agent.deps(user)) if callable(agent.deps) else agent.deps


def _listed(hook: Any, unless_in: tuple[Any, ...] = ()) -> tuple[Any, ...]:
    return () if hook is None or hook in unless_in else (hook,)
