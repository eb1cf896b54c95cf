"""The loop. It looks at the state, performs one effect, and records what happened.

It keeps nothing in local variables from one round to the next. That is why resuming a run,
after an approval or a crash, is only a matter of calling it again.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable

from plainloop import budget, compaction, gate, replies
from plainloop.errors import ModelError, Stop
from plainloop.events import Aside, Compacted, Noted, Outcome, RequestFailed
from plainloop.execute import execute
from plainloop.prompt import build_request
from plainloop.run import Run

MAX_REJECTIONS = 3
MAX_RETRY_WAIT = 120

NUDGE = Noted(
    "repeating",
    "You are repeating calls and getting the same results. Use what you have, or try another way.",
)
ANSWER_NOW = Noted("answer_only", "Call no more tools. Answer now with what you have.")


async def loop(run: Run, think: Callable[[Run], Awaitable[None]]) -> Outcome:
    """Work until the run is done or needs a person. A guardrail that trips raises Stop.

    `think` decides what comes next: for an agent it is `ask_model`, and for a flow its graph.
    """
    state = run.state
    while True:
        # Answer. An empty, cut-off or ill-formed one is sent back, but not for ever.
        if state.reply:
            objection = replies.objection(state, run.toolset)
            if not objection:
                return "done"
            run.record(objection)
            if state.rejections > MAX_REJECTIONS or objection.why == "refused":
                raise Stop(f"The model gave no usable answer. {objection.text}", "model_error")

        budget.check_time(state.budget, run.seconds)
        run.config.effects.between()  # a worker that shuts down hands the run over here

        # Act. The gate refuses bad calls, and holds back those that a person must decide.
        if state.open_calls:
            if allowed := await gate.admit(run):
                await execute(run, allowed)
            elif state.open_calls:
                return "pending"
            continue

        # Going in circles: one nudge, then a turn that may only answer, then stop.
        if state.repeats.stalled_turns > state.repeats.warnings:
            if state.repeats.answer_only:
                raise Stop("It kept making the same calls, with the same results.", "repeating")
            run.record(ANSWER_NOW if state.repeats.warnings else NUDGE)

        await think(run)


async def ask_model(run: Run) -> None:
    """Take one turn, unless the prompt has first to be made to fit the window."""
    await run.choose_model()
    if not compaction.is_due(run.state):
        await request(run)
    elif isinstance(remedy := compaction.make_room(run.state), Compacted):
        run.record(remedy)
    else:
        await request(run, aside=remedy)


async def request(run: Run, aside: Aside | None = None) -> None:
    """Make one request. Its worst case is checked against the budget and recorded beforehand."""
    intent = await budget.reserve(run, aside)  # steps, tokens and money
    run.record(intent)
    run.reservations.add(run)
    try:
        await run.commit()
        start = time.perf_counter()
        reply = await run.complete(build_request(run.state.conversation, intent), stream=not aside)
        await replies.receive(run, reply, intent, round(time.perf_counter() - start, 6))
        return
    except ModelError as error:
        failure = error
        run.record(RequestFailed(str(error), error.kind, error.billed, error.window))
    finally:
        run.reservations.release(run)
    await _recover(run, failure)


async def _recover(run: Run, error: ModelError) -> None:
    """Wait for a retry, or move to the fallback model, or stop."""
    if error.kind == "overflow":
        return  # the next round compacts
    state, attempts, wait = run.state, run.failures, error.retry_after
    if wait is None:
        wait = min(0.5 * 2 ** min(attempts - 1, 4), 8) * random.uniform(0.75, 1)
    in_time = wait <= min(MAX_RETRY_WAIT, state.budget.max_seconds - run.seconds)
    if error.kind == "transient" and attempts <= state.conversation.model.retries and in_time:
        await run.commit()
        await asyncio.sleep(wait)
    elif not run.fall_back():
        out_of_time = error.kind == "transient" and not in_time and wait <= MAX_RETRY_WAIT
        raise Stop(str(error), "time" if out_of_time else "model_error")
