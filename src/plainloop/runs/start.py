"""Starting a run: on its own, as the next turn of a thread, or for a worker. A key starts one."""

import asyncio
import bisect
import contextlib
import copy
import os
import time
import weakref
from collections.abc import Iterable
from contextlib import AsyncExitStack
from datetime import datetime
from typing import Any, Generic, NamedTuple

import msgspec

from plainloop._util.json_repair import parse_json
from plainloop._util.text import short_hash
from plainloop.budget import Limits, with_limits
from plainloop.errors import RunBusy, SetupError, Stop, StoreError, UnknownRun
from plainloop.events import Goal, Queued, Started
from plainloop.guards import apply_guards, as_guards
from plainloop.messages import Content, Json, ToolSpec, as_json, read_content
from plainloop.prompt import Conversation
from plainloop.run import Run, RunConfig
from plainloop.runs import threads
from plainloop.runs.config import (
    Definition,
    Host,
    check_user,
    config_for,
    idle_config,
    with_client_tools,
    with_deps,
)
from plainloop.runs.drive import CANCELLED, begin, end_run, run_to_end, stopped_by
from plainloop.runs.history import read_history
from plainloop.runs.linking import link_history
from plainloop.runs.load import load_outcome, load_state
from plainloop.runs.notifying import send_notifications
from plainloop.runs.resume import WORKER_PATIENCE_SECONDS, Occasion, continue_run, relay
from plainloop.state import State
from plainloop.tools.client import read_client_tools
from plainloop.tools.context import Context, Deps, check_key, timestamp_of

MAX_METADATA_BYTES = 16_000
JOIN_POLL_SECONDS = 1  # how soon a caller who has joined a run notices that its process has died


class _Line(list[int]):
    """The turns of one thread that wait in this process, in order. Only the first polls."""


_lines = weakref.WeakValueDictionary[object, _Line]()  # by journal, user and thread


class RunOptions(Limits, Generic[Deps], total=False):
    thread: str | None
    history: Iterable[Any]
    user: str | None
    deps: Deps | None
    key: str | None
    metadata: Json | None
    client_tools: Iterable[ToolSpec]


class SubmitOptions(RunOptions, total=False):
    at: datetime | None


class _NewRun(NamedTuple):
    started: Started
    goal: Goal | Stop  # as the guards have left it
    config: RunConfig

    def run(self, turn: int = 0) -> Run:
        started = self.started.replace(turn=turn, at=time.time())
        return Run(State(started, Conversation()), self.config)


class _KeyTaken(Exception):
    """Another caller has started the run of this key a moment ago."""


async def start_run(agent: Definition, content: Content, host: Host, options: RunOptions) -> State:
    """Do a new run here; or join the one that its key has started before."""
    started, goal = _read_request(agent, content, host, options)
    deps = options.get("deps")
    while not (earlier := await _same_request(agent, started)):
        context = _context(started, deps)
        config = await config_for(agent, context, started.budget, host)
        config = with_client_tools(config, started.client_tools)
        if not (host.served or host.effects.is_rehearsal):
            await check_user(agent, started.user)
        started = started.replace(had_deps=config.context.deps is not None)
        with contextlib.suppress(_KeyTaken):
            state = await _do(_NewRun(started, await _guarded(config, goal), config))
            if agent.notify:
                await send_notifications(agent, state.id)
            return state
    return await _join(agent, earlier, host, deps)


async def submit_run(
    agent: Definition, content: Content, host: Host, options: SubmitOptions
) -> str:
    """Record a run for a worker, which has the keys and the tools, and return its id."""
    if options.get("deps") is not None:
        raise SetupError(
            "deps cannot travel to a worker: give Agent(deps=) a function of the user."
        )
    at = options.pop("at", None)
    until = None if at is None else timestamp_of("at", at)
    started, goal = _read_request(agent, content, host, options)
    if not (agent.own_model or agent.tools):  # it is no app, and only hands runs to one by name
        started = started.replace(origin="")
    while not (earlier := await _same_request(agent, started)):
        if not host.served:
            await check_user(agent, started.user)
        config = idle_config(agent, host)._replace(context=_context(started, None))
        if agent.guard is not None:
            context = await with_deps(agent, config.context)
            config = config._replace(context=context, guards=as_guards(agent.guard))
        try:
            await _enqueue(
                _NewRun(started, await _guarded(config, goal), config), Queued(until=until)
            )
            return started.run_id
        except _KeyTaken:
            continue
        finally:
            await agent.journal.release(started.run_id)
    return earlier


def _read_request(
    agent: Definition, content: Content, host: Host, options: RunOptions
) -> tuple[Started, Goal]:
    """Check what the caller asks for, and describe the run that it would be."""
    limits: Any = {k: v for k, v in options.items() if k not in _NOT_LIMITS}
    budget = with_limits(agent.budget, limits)
    user, thread, given = options.get("user"), options.get("thread"), options.get("history")
    history = read_history(given) if given else ()
    goal = Goal(*read_content(content))
    if not (goal.text.strip() or goal.media):
        raise SetupError("The goal is empty: say what the agent should do.")
    if history and thread is not None:
        raise SetupError("Pass thread= or history=, not both: a thread keeps its own history.")
    for name in (user, thread):
        if name is not None and not (isinstance(name, str) and name.isprintable()):
            raise SetupError("user and thread must be printable strings: pass str(...) of your id.")

    started = Started(
        run_id=os.urandom(8).hex(),
        agent=agent.name,
        budget=budget,
        user=user,
        history=history,
        thread=thread,
        metadata=_read_metadata(options.get("metadata")),
        served=host.served,
        origin=agent.origin,
        goal_hash=goal.short_hash,
    )
    if client_tools := options.get("client_tools"):
        started = started.replace(client_tools=read_client_tools(client_tools))
    if (key := options.get("key")) is None:
        return started, goal
    # With the key in it, the hash cannot give away what a guard takes out of the goal.
    request = msgspec.json.encode((check_key(key), goal, thread)).decode()
    key_hash = hash_key(agent, user, key)
    return started.replace(key_hash=key_hash, request_hash=short_hash(request)), goal


def hash_key(agent: Definition, user: str | None, key: str) -> str:
    return short_hash(repr((agent.name, agent.origin, user, key)))


_NOT_LIMITS = RunOptions.__annotations__.keys() - Limits.__annotations__.keys()


def _read_metadata(given: object) -> Json:
    if given is None:
        return {}
    if not (isinstance(given, dict) and all(isinstance(name, str) for name in given)):
        raise SetupError('metadata must be a dict with text for keys, such as {"ticket": "T-7"}.')
    text = as_json(given, "metadata", MAX_METADATA_BYTES)
    try:
        metadata: Json = parse_json(text)
    except ValueError as error:
        raise SetupError(f"metadata cannot be stored: {error}.") from None
    return metadata


def _context(started: Started, deps: Any) -> Context:
    metadata = copy.deepcopy(started.metadata) if started.metadata else {}
    return Context(started.run_id, started.user, deps, metadata=metadata, served=started.served)


async def _guarded(config: RunConfig, goal: Goal) -> Goal | Stop:
    try:
        return await apply_guards(config.guards, goal, config.context) if config.guards else goal
    except Stop as stop:
        return stop


async def _do(new: _NewRun) -> State:
    async with AsyncExitStack() as own:
        own.push_async_callback(new.config.journal.release, new.started.run_id)
        if new.started.thread is None:
            run = await _begin_alone(new)
        else:
            run = await _begin_on_thread(new, await own.enter_async_context(AsyncExitStack()))
        if not run.state.ended:
            await run_to_end(run)
    return run.state


async def _begin_alone(new: _NewRun) -> Run:
    run = new.run()
    started = run.state.started
    if started.history:
        started = await link_history(run.config.journal, started, run.toolset)
    try:
        if isinstance(new.goal, Stop):
            begin(run, started, None)
            await end_run(run, stopped_by(new.goal))
        elif started.conversation:
            await threads.begin_in_conversation(run, started, new.goal)
        else:
            begin(run, started, new.goal)
        if started.key_hash:
            await run.commit(durable=True)
    except RunBusy:
        raise _KeyTaken from None
    return run


async def _begin_on_thread(new: _NewRun, held: AsyncExitStack) -> Run:
    """Begin at once if the thread is free. Or else record the message, and wait for its turn."""
    journal, goal = new.config.journal, new.goal
    run = None
    if isinstance(goal, Goal) and not new.started.key_hash:
        run = new.run(await threads.next_turn(journal, new.started))
        if begun := await _try_turn(run, goal, held):
            return begun

    if not (
        run and await journal.runs(id=run.state.id)
    ):  # the answer to a question has recorded itself
        run = await _enqueue(new, Queued(held=True))
    if isinstance(goal, Stop):
        return run
    give_up, pause = time.monotonic() + max(new.started.budget.max_seconds, 1), 0.002
    turn = run.state.started.turn
    line = _lines.setdefault((id(journal), new.started.user, new.started.thread), _Line())
    bisect.insort(line, turn)
    try:
        while line[0] != turn or not (begun := await _try_turn(run, goal, held)):
            await run.check_mail()
            if time.monotonic() > give_up:
                thread = new.started.thread
                raise RunBusy(
                    f"The thread {thread!r} stayed busy for all of max_seconds: try later."
                )
            if run.config.effects.leaving:
                raise asyncio.CancelledError
            pause = min(pause * 2, 0.05)
            await asyncio.sleep(min(max(pause, line.index(turn) / 100), 1))
    except Stop as stop:
        await end_run(run, stopped_by(stop))
        return run
    except BaseException:
        # A server that shuts down leaves the message for its next start.
        if not run.config.effects.leaving:
            with contextlib.suppress(StoreError, RunBusy):
                await end_run(run, CANCELLED)
        raise
    finally:
        line.remove(turn)
    return begun


async def _try_turn(run: Run, goal: Goal, held: AsyncExitStack) -> Run | None:
    try:
        return await threads.begin_turn(run, goal, await threads.claim_turn(run, held), held)
    except (RunBusy, UnknownRun):  # the run before is at work, or has just been deleted
        await held.aclose()
        return None


async def _enqueue(new: _NewRun, queued: Queued) -> Run:
    """Record a run that is to begin later. One whose goal a guard stopped ends at once."""
    journal, is_stopped = new.config.journal, isinstance(new.goal, Stop)
    while True:
        turn = await threads.next_turn(journal, new.started, scheduled=queued.until is not None)
        run = new.run(turn)
        run.record(queued.replace(started=run.state.started, goal=None if is_stopped else new.goal))
        try:
            if isinstance(new.goal, Stop):
                await end_run(run, stopped_by(new.goal))
            await run.commit(durable=True)
            return run
        except RunBusy:  # another run has taken that turn, or that key
            if new.started.key_hash and await journal.runs(key_hash=new.started.key_hash):
                raise _KeyTaken from None


async def _same_request(agent: Definition, started: Started) -> str | None:
    """Find the run that this key has started, and check that it was for the same goal."""
    if not started.key_hash:
        return None
    for record in await agent.journal.runs(key_hash=started.key_hash):
        earlier = await load_state(agent.journal, record.id)
        if earlier.started.request_hash != started.request_hash:
            raise SetupError(
                "That key has been used for another goal or thread: give each request its own key."
            )
        return record.id
    return None


async def _join(agent: Definition, run_id: str, host: Host, deps: Any) -> State:
    """Follow a run to its end, and take it over if its process has died or no worker comes."""
    following = asyncio.ensure_future(relay(agent.journal, run_id, host, start=0))
    # The events reach the stream from the journal, whoever does the work.
    takeover = Occasion(deps=deps, unasked=True)
    give_up = time.monotonic() + WORKER_PATIENCE_SECONDS
    try:
        while not (await asyncio.wait([following], timeout=JOIN_POLL_SECONDS))[0]:
            state = await load_outcome(agent.journal, run_id)
            is_patient = host.served or time.monotonic() < give_up
            is_for_workers = state.queued and state.submitted and is_patient
            if not (state.ended or is_for_workers or await agent.journal.is_held(state.id)):
                with contextlib.suppress(RunBusy):
                    await continue_run(agent, state.id, host._replace(stream=None), takeover)
        return following.result()
    finally:
        following.cancel()
