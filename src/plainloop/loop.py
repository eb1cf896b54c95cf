"""The loop. It looks at the state, performs one effect, and records what happened.

It keeps nothing in local variables from one round to the next. That is why resuming a run,
after an approval or a crash, is only a matter of calling it again.
"""

import asyncio
import functools
import random
import time

import msgspec

from plainloop import budget, compaction, gate, mailbox
from plainloop._util.redaction import describe, redact
from plainloop._util.text import encodable, measure
from plainloop.errors import ModelError, SetupError, Stop
from plainloop.events import (
    Aside,
    ModelChosen,
    Noted,
    Outcome,
    ReasoningDelta,
    Replied,
    Requested,
    RequestFailed,
    TextDelta,
)
from plainloop.execute import execute
from plainloop.guards import apply_guards, guard_calls
from plainloop.messages import (
    CUT_OFF,
    Call,
    Json,
    Message,
    ModelInfo,
    Reply,
    Usage,
    measure_message,
    parsed,
    with_distinct_ids,
)
from plainloop.prompt import build_request
from plainloop.protocols import Pacer
from plainloop.run import Run
from plainloop.state import State

MAX_REJECTIONS = 3
MAX_LESSONS = 8
MAX_RETRY_WAIT = 120
MIN_RATE_LIMIT_WAIT = 0.25
MAX_WAIT_WITH_FALLBACK = 10  # for a turn at a model that is rate-limited
MAX_REPORTED_TOKENS = 10**9  # a larger count is a server's mistake

NUDGE = Noted(
    "repeating",
    "You are repeating calls and getting the same results. Use what you have, or try another way.",
)
ANSWER_NOW = Noted("answer_only", "Call no more tools. Answer now with what you have.")


async def loop(run: Run) -> Outcome:
    """Work until the run is done or has to wait. A guardrail that trips raises Stop."""
    state = run.state
    while True:
        # Listen: for a message, a delivery or a cancellation, from any process.
        await read_mailbox(run)

        # Answer. An empty, cut-off or ill-formed one is sent back, but not for ever.
        if state.closed and not state.open_calls:
            return "done"  # it was opened again only to settle a doubt
        if state.reply and not state.open_calls:
            if objection := validate_answer(run):
                send_back(run, objection)
            elif await close_mailbox(run):
                return "done"
            continue

        for each in (run, *run.above):
            budget.check_time(each.state.budget, each.seconds)
        if run.config.effects.leaving:  # the process shuts down, and another takes over from here
            raise asyncio.CancelledError

        # Act. The gate refuses bad calls, and holds back those that must wait.
        if state.open_calls:
            if allowed := await gate.next_calls(run):
                await execute(run, allowed)
            elif state.waits():
                return "pending"
            continue

        # Going in circles: one nudge, then a turn that may only answer, then stop.
        if state.loops.stalled_turns > state.loops.warnings:
            if state.loops.answer_only:
                raise Stop("It kept making the same calls, with the same results.", "repeating")
            run.record(ANSWER_NOW if state.loops.warnings else NUDGE)

        # Think. An extension, such as a flow's graph, may take the model's turn.
        for extension in run.config.extensions:
            if await extension.take_turn(run):
                break
        else:
            await ask_model(run)


async def ask_model(run: Run) -> None:
    """Take one turn, unless the prompt has first to be made sendable."""
    await choose_model(run)
    while pacer := getattr(run.model, "pacer", None):
        if await _wait_for_turn(run, pacer):
            break
    remedy = compaction.next_remedy(run.state)
    if remedy is None or isinstance(remedy, Aside):
        await request(run, aside=remedy)
    else:
        run.record(remedy)


async def request(run: Run, aside: Aside | None = None, *, recover: bool = True) -> None:
    """Make one request. Its worst case is checked against the ceilings and recorded beforehand."""
    state, reservations = run.state, run.team.reservations
    afford = functools.partial(within_ceilings, run)
    spent_before = state.spent.bound_cents
    planned = budget.plan_request(state, aside)
    try:
        intent = await reservations.fit(planned, afford)
        for extension in run.config.extensions:
            intent = await extension.reserve(run, intent)
        # Again, since a sub-agent beside this one may have spent while an extension waited.
        intent = await reservations.fit(intent, afford) if run.config.extensions else intent
        run.record(intent)
        reservations.hold(run)
        await run.commit()
        for extension in () if aside else run.config.extensions:
            extension.on_request(run)
        failure = await _complete(run, intent)
    finally:
        reservations.release(run)
        for extension in run.config.extensions:
            await extension.settle(run, planned, _most_spent(state) - spent_before)
    if failure and recover:
        await _recover(run, failure)


def _most_spent(state: State) -> float:
    """Bound the cost of the run's own requests. One that was cut off is still open, and counts."""
    return state.spent.bound_cents + ((state.request.max_cents or 0) if state.request else 0)


def within_ceilings(run: Run, intent: Requested) -> Requested:
    """Cut a request to what the run, and each run that it works for, can pay; or raise Stop."""
    model = intent.model or run.state.conversation.model
    for payer in (each.state for each in (run, *run.above)):
        spent = payer.total(reserved=True)
        try:
            if not (intent.aside or intent.ticket):
                budget.check_steps(payer.budget, spent)
            intent = budget.fit_tokens(intent, payer.budget, spent)
            intent = budget.fit_cost(intent, model, payer.budget, spent)
        except Stop as stop:
            stop.run_id = payer.id
            raise
    return intent


# The mailbox.


async def read_mailbox(run: Run) -> None:
    state = run.state
    if state.open_calls and _only_reads(run):
        return  # a message cannot change what reads do
    if not state.open_calls and (state.reply or state.closed):
        return  # close_mailbox takes the last look
    if await run.check_mail() or run.above:
        await mailbox.take_mail(run)


async def close_mailbox(run: Run) -> bool:
    """Refuse further messages, and tell whether all that were accepted have been seen."""
    if run.above:
        return True
    journal = run.config.journal
    unread = await journal.close_mailbox(run.state.id)
    messages = [mail for mail in unread if mail.kind == "message"]
    if messages:
        await journal.close_mailbox(run.state.id, closed=False)
        await mailbox.take_mail(run)
    return not messages


def _only_reads(run: Run) -> bool:
    for call in run.state.open_calls.values():
        tool = run.toolset.tools.get(call.call.name)
        if call.asked or not (tool and tool.read_only):
            return False
    return True


# Answers.


def validate_answer(run: Run) -> Noted | None:
    """Say, in words for the model, why a reply without calls cannot end the run."""
    reply = run.state.reply
    assert reply
    if reply.finish == "refused":
        return Noted("refused", "The reply was refused or filtered by the provider.")
    if not reply.text.strip():
        return Noted("empty", "Your reply was empty. Call a tool, or give your answer.")
    if reply.finish == "length":
        return Noted("cut_off", "Your reply was cut off. Continue exactly where it stopped.")
    for extension in run.config.extensions:
        if why := extension.check_answer(run):
            return Noted("unfinished", why)
    if run.toolset.output:
        try:
            run.toolset.output.parse(run.state.answer)
        except ValueError as error:
            return Noted("invalid", f"Your answer does not fit the schema: {error}. Send it again.")
    return None


def send_back(run: Run, objection: Noted) -> None:
    run.record(objection)
    hopeless = objection.why == "refused" and not compaction.set_aside_refused(run.state)
    if hopeless or run.state.setbacks.rejections > MAX_REJECTIONS:
        raise Stop(f"The model gave no usable answer. {objection.text}", "model_error")


# Requests.


async def choose_model(run: Run) -> None:
    """Record the model and its prices, whenever they differ from those on record."""
    assert run.model
    conversation = run.state.conversation
    try:
        info = await run.config.effects.prepare(run.model, run)
        for each in (run, *run.above):
            budget.require_price(each.state.budget, info)
    except Stop:
        raise
    except Exception as error:
        if _fall_back(run):
            await choose_model(run)
            return
        own_words = isinstance(error, SetupError | ModelError)
        raise Stop(redact(str(error)) if own_words else describe(error), "model_error") from error
    if learned := conversation.learned.get(info.name):
        info = _as_learned(info, learned)
    if info is not conversation.model and info != conversation.model:
        run.record(ModelChosen(info))


def _as_learned(info: ModelInfo, learned: Json) -> ModelInfo:
    if cap := learned.get("max_output"):
        info = info.replace(max_output=min(info.max_output, cap), output_limit=cap)
    if learned.get("prompted"):
        info = info.replace(prompted=True, overhead=learned.get("overhead", info.overhead))
    return info


async def _wait_for_turn(run: Run, pacer: Pacer) -> bool:
    """Wait with the other runs at a rate-limited model, or move to the fallback and say False."""
    await run.commit()
    patience = MAX_WAIT_WITH_FALLBACK if getattr(run.model, "fallback", None) else None
    try:
        async with asyncio.timeout(patience):
            await pacer.wait_for_turn()
    except TimeoutError:
        _fall_back(run)
        await choose_model(run)
        return False
    await read_mailbox(run)  # a message may have come meanwhile
    return True


async def _complete(run: Run, intent: Requested) -> ModelError | None:
    """Send the request, and record its reply or its failure."""
    state, stream = run.state, run.config.stream
    streamed: list[str] = []

    def on_text(text: str) -> None:
        if text and stream:
            streamed.append(text)
            stream.put(TextDelta(text, run_id=state.id))

    def on_reasoning(text: str) -> None:
        if text and stream:
            stream.put(ReasoningDelta(text, run_id=state.id))

    shown = stream is not None and not (intent.aside or run.above)
    # If a guard reads replies, text streams only once it has passed.
    live = shown and not any(Replied in guard.kinds for guard in run.config.guards)
    noted = state.setbacks.noted
    sent = build_request(state.conversation, intent).replace(
        conversation_id=run.top.state.conversation_id,
        correcting=noted is not None and noted.why == "invalid",
        on_reasoning=on_reasoning if live else None,
    )
    began = time.perf_counter()
    try:
        reply = await run.config.effects.complete(run, sent, on_text if live else None)
    except Stop:
        raise
    except asyncio.CancelledError:
        if streamed:  # so that what had arrived is counted
            cut_off = ModelError("The request was cut off.", billed=True, blames_prompt=False)
            _record_failure(run, cut_off, streamed)
        raise
    except Exception as error:
        if not isinstance(error, ModelError):
            error = ModelError(
                f"The model raised {describe(error)}", billed=True, blames_prompt=False
            )
        _record_failure(run, error, streamed)
        return error

    run.earlier_failures = 0
    event = _as_event(run, reply, intent).replace(seconds=round(time.perf_counter() - began, 6))
    if run.config.guards:
        event = await _guarded(run, event)
    if shown and not streamed:
        on_text(event.text)
    run.record(event)
    return None


def _record_failure(run: Run, error: ModelError, streamed: list[str]) -> None:
    conversation = run.state.conversation
    known = conversation.learned.get(conversation.model.name, {})
    has_news = (known | error.learned) != known
    is_lesson = has_news and run.state.setbacks.lessons < MAX_LESSONS
    failed = RequestFailed(
        error=redact(str(error)),
        kind=error.kind,
        billed=error.billed,
        window=error.window,
        streamed_tokens=measure(encodable("".join(streamed))).tokens,
        learned=error.learned if is_lesson else {},
        blames_prompt=error.blames_prompt and error.kind == "fatal" and not is_lesson,
    )
    run.record(failed)


async def _recover(run: Run, error: ModelError) -> None:
    """Wait for a retry, or move to the fallback model, or stop."""
    state, failure = run.state, run.state.setbacks.failure
    assert failure
    if error.kind == "overflow" or failure.learned or compaction.set_aside_refused(state):
        return  # the next round sends something else
    attempts = state.setbacks.failures - run.earlier_failures
    wait = error.retry_after
    if wait is None:
        wait = min(0.5 * 2 ** min(attempts - 1, 4), 8) * random.uniform(0.75, 1)
    time_left = state.budget.max_seconds - run.seconds
    if error.rate_limited and not getattr(run.model, "fallback", None):
        run.earlier_failures += 1  # it uses up no retry: only the time ceiling ends this
        wait = max(wait, MIN_RATE_LIMIT_WAIT)
        in_time = may_retry = wait <= time_left
    else:
        in_time = wait <= min(MAX_RETRY_WAIT, time_left)
        may_retry = in_time and attempts <= state.conversation.model.retries
    if error.kind == "transient" and may_retry:
        await run.commit()
        await run.config.effects.sleep(wait)
    elif not _fall_back(run):
        out_of_time = error.kind == "transient" and not in_time and wait <= MAX_RETRY_WAIT
        raise Stop(failure.error, "time" if out_of_time else "model_error")


def _fall_back(run: Run) -> bool:
    fallback = getattr(run.model, "fallback", None)
    if fallback:
        run.model = fallback
        run.earlier_failures = run.state.setbacks.failures
    return fallback is not None


# Replies.


def _as_event(run: Run, reply: Reply, intent: Requested) -> Replied:
    """Normalize a reply's tool calls, and add its cost."""
    conversation = run.state.conversation
    text, usage, bound = encodable(reply.text), reply.usage, None
    if not (usage and is_credible(usage)):
        said = measure_message(
            Message("assistant", text, calls=reply.calls, reasoning=reply.reasoning)
        )
        was_cut_off = reply.finish == "length"
        likely = intent.max_output if was_cut_off else min(said.tokens, intent.max_output)
        most = intent.max_output if was_cut_off else min(said.bound, intent.max_output)
        usage = Usage(conversation.estimate_input(intent), likely)
        bound = Usage(intent.max_input, most)
    return Replied(
        text=text,
        calls=() if intent.aside else _normalize_calls(run, reply),
        finish=reply.finish,
        reasoning=reply.reasoning,
        usage=usage,
        cost_cents=conversation.model.cost_cents(usage),
        estimated=bound is not None,
        bound=bound,
    )


def is_credible(usage: Usage) -> bool:
    counts = msgspec.structs.astuple(usage)
    return usage.input_tokens > 0 and min(counts) >= 0 and max(counts) <= MAX_REPORTED_TOKENS


def _normalize_calls(run: Run, reply: Reply) -> tuple[Call, ...]:
    if not reply.calls or reply.finish == "refused":
        return ()
    calls = list(map(parsed, reply.calls))
    if reply.finish == "length":
        # Even if it parses: some servers close the braces of a call that they cut off.
        calls[-1] = Call(calls[-1].name, id=calls[-1].id, unparsed=CUT_OFF)
    calls = list(map(run.toolset.resolve, calls))
    return with_distinct_ids(calls, run.state.conversation.results, _id_prefix(run.state))


def _id_prefix(state: State) -> str:
    """Number calls apart from other open runs of the conversation, since `withdraw` goes by id."""
    if state.detached:
        return f"call_t{state.started.turn}"
    if state.started.awaited and state.started.thread is None and state.conversation.awaited:
        return f"call_{state.id[:6]}"
    return "call"


async def _guarded(run: Run, reply: Replied) -> Replied:
    """Apply the guards to a reply and to each of its calls. Its cost stays as it is."""
    guards = run.config.guards
    try:
        passed = await apply_guards(guards, reply, run.context)
        calls = with_distinct_ids(list(passed.calls), run.state.conversation.results)
        calls, refusals = await guard_calls(guards, calls, run.context)
    except BaseException:
        run.record(reply.replace(text="", calls=(), finish="stop", reasoning=None, withheld=True))
        raise
    return reply.replace(
        text=passed.text, calls=calls, reasoning=passed.reasoning, refusals=refusals
    )
