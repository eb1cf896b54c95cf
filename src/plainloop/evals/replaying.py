"""Replay: today's code runs the real loop, and a recording stands in for the world."""

import contextlib
import copy
from typing import Any

from plainloop._util.aio import blocking
from plainloop._util.redaction import describe
from plainloop.agent import Agent
from plainloop.errors import SetupError, Stop
from plainloop.evals.files import File
from plainloop.evals.isolation import unlogged
from plainloop.evals.playback import Playback
from plainloop.evals.recordings import Recording, recordings_of
from plainloop.evals.segments import Segment, segments_of, team_states
from plainloop.events import Ended, Resumed
from plainloop.extensions.subagents import NO_LIMIT
from plainloop.loop import loop
from plainloop.messages import Value
from plainloop.run import Run, RunConfig
from plainloop.runs.config import Host, config_for, with_client_tools
from plainloop.runs.drive import record_setup, stopped_by
from plainloop.runs.threads import resumed_config
from plainloop.state import State
from plainloop.testing import ScriptedModel
from plainloop.tools.context import Context


class Replayed(Value, frozen=True, omit_defaults=False):
    id: str
    same: bool
    requests: int  # those found to be the same
    difference: str  # the first, as a diff from the recorded to today's


async def areplay(agent: Agent, *runs: File, deps: Any = None) -> list[Replayed]:
    """Replay runs, given as ids in the agent's store or as exported files."""
    if not runs:
        raise SetupError("Say which runs to replay, by their ids or in an exported file.")
    if not agent.model:  # none is asked, so none is needed
        agent = agent.replace(model=ScriptedModel(()))
    results = []
    with unlogged():
        for run in runs:
            for recording in await recordings_of(agent.journal, run):
                results.append(await _replay_one(agent, recording, deps))
    return results


replay = blocking(areplay)


async def _replay_one(agent: Agent, recording: Recording, deps: Any) -> Replayed:
    config = None
    async with contextlib.aclosing(Playback()) as playback:
        with contextlib.suppress(Stop):  # at the first difference
            for segment in segments_of(recording):
                if recording.format == 1:
                    _as_in_format_1(segment.start)
                playback.begin(segment)
                config = config or await _config(agent, segment.start, playback, deps)
                await _play(segment, config, playback)
    return Replayed(recording.run, not playback.difference, playback.requests, playback.difference)


def _as_in_format_1(top: State) -> None:
    """Turn off what format 1 did not have: summaries to save money, and setting content aside."""
    top.budget = NO_LIMIT
    for state in team_states(top):
        state.setbacks.prompt_refused = False


async def _config(agent: Agent, state: State, playback: Playback, deps: Any) -> RunConfig:
    started = state.started
    if started.parent:
        raise SetupError(f"Run {state.id} is a sub-agent's: replay {started.parent}.")
    context = Context(state.id, started.user, deps, metadata=copy.deepcopy(started.metadata))
    try:
        config = await config_for(agent, context, NO_LIMIT, Host(playback))
        return with_client_tools(config, started.client_tools)
    except SetupError:
        raise
    except Exception as error:
        playback.differ(state, f"today it cannot start: {describe(error)}")


async def _play(segment: Segment, config: RunConfig, playback: Playback) -> None:
    """Run today's loop from the start of a segment, and raise Stop if it differs."""
    state = segment.start
    try:
        run = Run(state, await resumed_config(config, state))
    except Exception as error:
        playback.differ(state, f"today it cannot go on: {describe(error)}")
    # The recorded ceilings hold, but for the one on time.
    run.record(Resumed(state.budget.replace(max_seconds=NO_LIMIT.max_seconds)))
    record_setup(run)
    try:
        ended = await _drive(run, is_entry=segment.is_entry)
    finally:
        if run.tasks:
            await run.cancel_tasks()
    if playback.difference:
        raise Stop
    how = f"today it ends as {ended.outcome}{f' ({ended.detail})' if ended.detail else ''}"
    playback.compare_ends(state, how)
    then = segment.recorded[state.id].ended
    if then and not segment.is_cut_short and then.outcome != ended.outcome:
        playback.differ(state, f"{how}, and not as {then.outcome}")


async def _drive(run: Run, *, is_entry: bool) -> Ended:
    """Run the loop between the extensions' hooks. Nothing has to be timed, stored or reported."""
    was_closed = run.state.closed
    try:
        for extension in run.config.extensions if is_entry and not was_closed else ():
            await extension.before(run)
        outcome = await loop(run)
    except Stop as stop:
        return was_closed or stopped_by(stop)
    except Exception as error:
        return Ended("escalated", "error", f"It failed with {describe(error)}")
    for extension in run.config.extensions if outcome == "done" and not was_closed else ():
        with contextlib.suppress(Exception):  # as in a real run, it keeps its answer
            await extension.after(run)
    return was_closed or Ended(outcome)
