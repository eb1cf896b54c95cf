"""Running calls that have passed the gate: the intent on record first, then the outcome."""

import asyncio
import logging
import random
import re
import time
import traceback
from typing import Any

import msgspec

from plainloop import compaction
from plainloop._util.aio import call_either
from plainloop._util.redaction import describe, redact
from plainloop._util.text import head, is_longer
from plainloop.errors import Stop, ToolError, Transient
from plainloop.events import CallFinished, CallRetrying, CallStarted
from plainloop.run import Run, apply_guards
from plainloop.tools.builtin import ManagedTool
from plainloop.tools.job import ValidatedCall, short_hash
from plainloop.tools.render import render
from plainloop.tools.tool import Context, TimedOut, Tool

log = logging.getLogger("plainloop")

MAX_PARALLEL = 32
MAX_ERROR_TOKENS = 300
# How HTTP and database libraries name the failures that can come after a request has gone out.
_BROKE_OFF = re.compile(
    "Time(d)?[Oo]ut|Connection(Reset|Aborted|Closed|Lost|DoesNotExist)|BrokenPipe|Disconnect"
    "|ProtocolError|(Read|Write|Payload|ClientOS)Error|IncompleteRead|EOFError"
)


async def execute(run: Run, jobs: list[ValidatedCall]) -> None:
    if len(jobs) == 1:
        await _perform(run, jobs[0])
        return
    slots = asyncio.Semaphore(MAX_PARALLEL)

    async def perform(job: ValidatedCall) -> None:
        async with slots:
            await _perform(run, job)
        await run.commit()  # a slow neighbour must not put this result at risk

    for error in await asyncio.gather(*map(perform, jobs), return_exceptions=True):
        if error:
            raise error


async def _perform(run: Run, job: ValidatedCall) -> None:
    tool, call = job.tool, job.call
    if isinstance(tool, ManagedTool):
        await tool.perform(run, job.progress, job.arguments)
        return
    writes, start = not tool.read_only, time.perf_counter()
    for attempt in range(tool.retries + 1):
        if writes:
            await run.raise_if_cancelled()
        if attempt:
            job.arguments = job.fresh_arguments()
        run.record(CallStarted(call.id, tool.name, tool.effect, job.signature if writes else ""))
        await run.commit(durable=writes)

        value, error = await _attempt(run, job)
        timed_out = isinstance(error, TimedOut)
        again = timed_out and tool.effect == "repeatable"
        if not (error and (again or _is_transient(error, tool))) or attempt == tool.retries:
            break
        run.record(CallRetrying(call.id, type(error).__name__, unknown=timed_out))
        await run.commit()
        await asyncio.sleep(min(0.25 * 2**attempt, 8) * random.uniform(0.75, 1))

    if timed_out and writes:
        run.ask(job.progress, "in_doubt", f"{error} It may or may not have taken effect.")
        return
    result = _failure(job, error) if error else await _success(job, value)
    seconds = round(time.perf_counter() - start, 6)
    await finish(run, result.replace(untrusted=tool.untrusted, seconds=seconds))
    if writes:
        await run.commit()
    if isinstance(error, Stop):
        raise error


async def _attempt(run: Run, job: ValidatedCall) -> tuple[Any, BaseException | None]:
    def context() -> Context:
        key = short_hash(f"{run.state.id}/{job.call.id}")
        return msgspec.structs.replace(run.context, idempotency_key=key)

    try:
        return await run.config.effects.invoke(run, job, context), None
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if task and task.cancelling():  # the run itself is being cancelled, or is out of time
            raise asyncio.CancelledError from error
        return None, error


def _is_transient(error: BaseException, tool: Tool) -> bool:
    if isinstance(error, Transient):
        return True
    # Each HTTP library has its own name for the status.
    holders = (error, getattr(error, "response", None))
    statuses = [
        getattr(h, name, None) for h in holders for name in ("status", "status_code", "code")
    ]
    return tool.effect != "write" and (429 in statuses or 503 in statuses)


async def _success(job: ValidatedCall, value: Any) -> CallFinished:
    if isinstance(value, CallFinished):  # replay and evaluation stand in for the tool
        return value
    text, is_json, media = render(value)
    digest = None
    if job.tool.digest:
        try:
            digest = render(await call_either(job.tool.digest, value)).text or "(empty)"
        except Exception as error:
            # The call did succeed. But a digest may be there to hide things, so show nothing.
            log.exception("The digest of %s failed.", job.tool.name)
            digest = f"The call succeeded, but its digest failed with {type(error).__name__}."
    return job.result(text, is_json=is_json, media=media, digest=digest)


def _failure(job: ValidatedCall, error: BaseException) -> CallFinished:
    own_words = isinstance(error, ToolError)
    text = redact(str(error)) if own_words else f"{job.tool.name} failed with {describe(error)}"
    text = head(text, MAX_ERROR_TOKENS)
    if _is_transient(error, job.tool):
        text += f"\nIt was tried {job.tool.retries + 1} times, so do not try again now."
    unsure = not job.tool.read_only and (_may_have_arrived(error) or job.progress.maybe_applied)
    if unsure:
        text += "\nIt may have taken effect all the same."
    trace = "" if own_words else redact("".join(traceback.format_exception(error)))[-20_000:]
    return job.result(text, "failed", maybe_applied=unsure, traceback=trace)


def _may_have_arrived(error: BaseException | None) -> bool:
    for _ in range(10):  # libraries wrap the errors of those beneath them
        if error is None or isinstance(error, Transient):
            break
        if any(_BROKE_OFF.search(kind.__name__) for kind in type(error).__mro__):
            return True
        error = error.__cause__ or error.__context__
    return False


async def finish(run: Run, result: CallFinished) -> None:
    """Record a result, after the guard has seen it, with a limit on what the model is shown."""
    if run.config.guards:
        try:
            result = await _screened(run, result)
        except Stop:
            blank = result.replace(is_json=False, media=(), digest=None, traceback="")
            run.record(blank.replace(text="[The result was withheld by a guard.]"))
            raise
    limit = compaction.result_limit(run.state.conversation)
    if is_longer(result.digest or result.text, limit):
        result = result.replace(max_tokens=limit)
    run.record(result)


async def _screened(run: Run, result: CallFinished) -> CallFinished:
    """The guard may change what the result says, but not the record of what happened."""
    passed = await apply_guards(run.config, result.replace(digest=None))
    digest = result.digest
    if digest is not None:
        shown = await apply_guards(run.config, result.replace(text=digest, digest=None))
        digest = shown.text or "(empty)"
    return result.replace(
        text=passed.text,
        digest=digest,
        media=passed.media,
        untrusted=result.untrusted or passed.untrusted,
        traceback=passed.traceback if passed.text == result.text else "",  # it repeats the text
    )
