"""Running calls that have passed the gate: the intent on record first, then the outcome."""

import asyncio
import functools
import inspect
import logging
import random
import time
import traceback
from typing import Any

import msgspec

from plainloop import compaction, items, writes
from plainloop._util.aio import FAILURES, call_either, pass_on_cancellation
from plainloop._util.redaction import describe, redact
from plainloop._util.text import encodable, head, is_longer, short_hash
from plainloop.errors import Stop, ToolError, Transient
from plainloop.events import CallFinished, CallRetrying, CallStarted, Decided, Effect, Status
from plainloop.guards import apply_guards
from plainloop.progress import ProgressReporter
from plainloop.protocols import Mail
from plainloop.run import Run, ValidatedCall
from plainloop.state import UNKNOWN, CallState, settled_result
from plainloop.tools import failures, signature
from plainloop.tools.context import Answer, Context, Question, Wait
from plainloop.tools.render import render
from plainloop.tools.tool import TimedOut, Tool

log = logging.getLogger("plainloop")

MAX_PARALLEL = 32
MAX_ERROR_TOKENS = 300


class ManagedTool(Tool):
    """A tool that acts on the run itself, and so needs no timeout, retry or check for repeats.

    `fn` is async, and takes the run and the call before its arguments. It returns the result, or
    records a CallFinished itself. After a crash it is called again.
    """

    @property
    def effect(self) -> Effect:
        return "managed"

    async def perform(self, run: Run, call: CallState, arguments: dict[str, Any]) -> None:
        run.record(CallStarted(call.call.id, self.name, "managed"))
        value = await self.fn(run, call.call, **arguments)
        if not call.finished:
            await finish(run, await success(call, self, value))

    @functools.cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return signature.open_parameters(self.fn)[2:]


async def execute(run: Run, calls: list[ValidatedCall]) -> None:
    """Run one write, or several reads side by side."""
    if len(calls) == 1:
        await _perform(run, calls[0])
        return
    slots = asyncio.Semaphore(MAX_PARALLEL)

    async def perform(call: ValidatedCall) -> None:
        async with slots:
            await _perform(run, call)
        await run.commit()  # a slow neighbour must not put this result at risk

    for error in await asyncio.gather(*map(perform, calls), return_exceptions=True):
        if error:
            raise error


async def _perform(run: Run, call: ValidatedCall) -> None:
    if isinstance(call.tool, ManagedTool):
        do = functools.partial(call.tool.perform, run, call.state, call.arguments)
        await run.config.effects.manage(run, call, do)
    elif call.tool.read_only:
        await _attempts(run, call)
    # If another call has claimed the effect meanwhile, ours stays open for the gate to judge again.
    elif claimed := await writes.claim_effect(run, call):
        try:
            await _attempts(run, claimed)
        finally:
            if call.state.write in (None, "declined"):
                await run.commit()
                await writes.release_effect(run, claimed)


async def _attempts(run: Run, call: ValidatedCall) -> None:
    """Call the tool, again if that is safe and may help, and record the outcome."""
    tool, began = call.tool, time.perf_counter()
    is_write = not tool.read_only
    for attempt in range(tool.retries + 1):
        if is_write and not await _may_start_write(run, call):
            return
        if attempt:  # new objects, in case the tool has changed the old ones
            call = call._replace(arguments=tool.validate(call.call.arguments))
        run.team.writing = tool if is_write else None  # a write runs alone in its team
        try:
            await _record_intent(run, call)
            value, error = await _attempt(run, call)
            if not (error and _is_retried(error, tool)) or attempt == tool.retries:
                await _record_outcome(run, call, value, error, time.perf_counter() - began)
                return
        finally:
            run.team.writing = None
        run.record(CallRetrying(call.call.id, type(error).__name__, failures.is_doubt(error)))
        await run.commit()
        await asyncio.sleep(min(0.25 * 2**attempt, 8) * random.uniform(0.75, 1))


async def _may_start_write(run: Run, call: ValidatedCall) -> bool:
    """Look for the last time: a reader may walk away, or a message or a cancellation come."""
    if run.config.stream or run.config.watchers:
        await run.commit()
    if run.config.stream:
        await run.config.stream.drained()
    has_message = any(mail.kind == "message" for mail in await run.check_mail())
    is_overtaken = has_message and not (call.state.in_doubt or run.state.closed)
    return not (is_overtaken or run.config.effects.leaving)


async def _record_intent(run: Run, call: ValidatedCall) -> None:
    intent = CallStarted(
        call_id=call.call.id,
        name=call.tool.name,
        effect=call.tool.effect,
        signature=call.signature,
        idempotency_key=call.idempotency_key,
    )
    run.record(intent)
    await run.commit(durable=not call.tool.read_only)


async def _attempt(run: Run, call: ValidatedCall) -> tuple[Any, BaseException | None]:
    reporter = ProgressReporter(run, call.state) if run.config.stream else None

    def context() -> Context:
        key = items.idempotency_key(run.state, call.state)
        served = run.top.state.started.served
        return msgspec.structs.replace(
            run.context_of(call.state),
            idempotency_key=key,
            served=served,
            on_progress=reporter,
            answer=_answer(call.state),
        )

    task = asyncio.current_task()
    assert task
    try:
        return await run.config.effects.invoke(run, call, context), None
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if asyncio.current_task(task.get_loop()) is not task:  # the coroutine is being discarded
            raise
        if task.cancelling():  # the run itself is being cancelled, or is out of time
            raise asyncio.CancelledError from error
        return None, error
    finally:
        if reporter:
            reporter.flush()


def _answer(call: CallState) -> Answer | None:
    if not call.answered:
        return None
    asked, decided = call.answered
    return Answer(settled_result(call.call, decided).value, asked.continuation)


def _is_retried(error: BaseException, tool: Tool) -> bool:
    if isinstance(error, TimedOut):
        return tool.effect == "repeatable"
    return isinstance(error, Transient) or (tool.effect != "write" and failures.is_overload(error))


async def _record_outcome(
    run: Run, call: ValidatedCall, value: Any, error: BaseException | None, seconds: float
) -> None:
    is_write = not call.tool.read_only
    if isinstance(error, TimedOut) and is_write:
        # It may still be running, so the model is not left to act on a failure.
        run.ask(call.state, "in_doubt", f"{error} It may or may not have taken effect.")
    elif isinstance(value, Wait | Question):
        await _wait(run, call, value)
    else:
        result = _failure(call, error) if error else await success(call.state, call.tool, value)
        await finish(run, result.replace(untrusted=call.tool.untrusted, seconds=round(seconds, 6)))
    if call.state.write == "returned":
        for earlier in call.resolves:
            if doubt := run.state.calls[earlier].waiting:
                run.record(Decided(doubt.id, "lapsed"))
    if is_write:
        await run.commit()
    if isinstance(error, Stop):
        raise error


async def _wait(run: Run, call: ValidatedCall, wait: Wait | Question) -> None:
    if isinstance(wait, Question):
        run.ask(
            call.state,
            "question",
            encodable(wait.text),
            approver="user",
            continuation=wait.continuation,
            untrusted=call.tool.untrusted and bool(wait.continuation),
        )
        return
    top, waiter = run.top.state, run.config.prefix + call.call.id
    key = delivery_key(top.started.agent, wait.key or f"\0{top.id} {waiter}")
    expected = Mail(top.id, "delivery", due=wait.due, key=key, waiter=waiter)
    mail = await run.config.journal.expect(expected)
    if (mail.run_id, mail.waiter) != (top.id, waiter):
        problem = f"The key {wait.key!r} has been waited on before, and a key serves one wait."
        run.record(call.result(problem, "failed"))
    elif wait.for_user:
        why = "It waits for the user's client."
        run.ask(call.state, "event", why, approver="user", key=key, due=wait.due)
    elif wait.key:
        run.ask(call.state, "event", f"It waits for {wait.key}.", key=key, due=wait.due)
    else:
        run.ask(call.state, "timer", "It sleeps until its time.", key=key, due=wait.due)


def delivery_key(agent: str, key: str) -> str:
    return short_hash(repr((agent, key)))


async def success(call: CallState, tool: Tool | None, value: Any) -> CallFinished:
    """Turn what a tool returned into a result."""
    if isinstance(value, CallFinished):  # replay and evaluation stand in for the tool
        return value
    digest = None
    if tool and tool.digest:
        try:
            digest = render(await call_either(tool.digest, value)).text or "(empty)"
        except FAILURES as error:
            pass_on_cancellation(error)
            # The call did succeed. But a digest may be there to hide things, so show nothing.
            log.exception("The digest of %s failed.", tool.name)
            digest = f"The call succeeded, but its digest failed with {type(error).__name__}."
    text, is_json, media = render(value)
    name = call.call.name
    status: Status = "runtime" if tool and not tool.is_action else "ok"
    return CallFinished(call.call.id, name, text, status, is_json, media=media, digest=digest)


def _failure(call: ValidatedCall, error: BaseException) -> CallFinished:
    tool = call.tool
    own_words = isinstance(error, ToolError | TimedOut)
    text = redact(str(error)) if own_words else f"{tool.name} failed with {describe(error)}"
    text = head(text, MAX_ERROR_TOKENS)
    if _is_retried(error, tool):
        text += f"\nIt was tried {tool.retries + 1} times, so do not try again now."
    unknown = not tool.read_only and (call.state.maybe_applied or failures.is_doubt(error))
    if unknown:
        text += f"\n{UNKNOWN}"
    trace = "" if own_words else redact("".join(traceback.format_exception(error)))[-20_000:]
    declined = not tool.read_only and failures.is_declined(error)
    return call.result(text, "failed", maybe_applied=unknown, declined=declined, traceback=trace)


async def finish(run: Run, result: CallFinished) -> None:
    """Record a result, after the guards have seen it."""
    try:
        result = await _guarded(run, result) if run.config.guards else result
    except Stop:
        blank = result.replace(is_json=False, media=(), digest=None, traceback="")
        record_result(run, blank.replace(text="[The result was withheld by a guard.]"))
        raise
    record_result(run, result)


def record_result(run: Run, result: CallFinished) -> None:
    """Record a result with a limit on what the model is shown, and open its doubt if it is one."""
    limit = compaction.result_limit(run.state.conversation)
    if is_longer(result.digest or result.text, limit):
        result = result.replace(max_tokens=limit)
    run.record(result)
    call = run.state.calls[result.call_id]
    if call.in_doubt and not call.waiting:
        run.ask(call, "in_doubt", UNKNOWN)


async def _guarded(run: Run, result: CallFinished) -> CallFinished:
    """Let the guards change what the result says, but not the record of what happened."""
    guards = run.config.guards
    passed = await apply_guards(guards, result.replace(digest=None), run.context)
    digest = result.digest
    if digest is not None:
        shown = await apply_guards(guards, result.replace(text=digest, digest=None), run.context)
        digest = shown.text or "(empty)"
    return result.replace(
        text=passed.text,
        digest=digest,
        media=passed.media,
        untrusted=result.untrusted or passed.untrusted,
        traceback=passed.traceback if passed.text == result.text else "",  # it repeats the text
    )
