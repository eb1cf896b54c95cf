"""The gate. Every call passes it, and is run, refused, or held for a person to decide."""

import contextlib
import logging
from typing import NamedTuple

from plainloop._util.aio import resolved
from plainloop.events import CallFinished, Question
from plainloop.execute import finish
from plainloop.messages import CUT_OFF
from plainloop.run import Run
from plainloop.runs import summary
from plainloop.state import UNKNOWN, CallState, State
from plainloop.tools.job import ValidatedCall
from plainloop.tools.tool import Tool

log = logging.getLogger("plainloop")

ALREADY_DONE = "This call has already succeeded, so it was not run again. Use its result."
CHANGED = "The tool's definition changed while the call was waiting, so it needs a new approval."
REPEATED = (
    "The same call has already succeeded, and the model insists on making it again. If it is "
    "meant to repeat, mark the tool repeatable=True, or read_only=True if it changes nothing."
)


class _Ask(NamedTuple):
    kind: Question
    why: str


async def admit(run: Run) -> list[ValidatedCall]:
    """The calls that may run now: one write, or the reads up to the next write."""
    allowed: list[ValidatedCall] = []
    blocked = False
    for progress in list(run.state.open_calls.values()):
        tool = run.toolset.tools.get(progress.call.name)
        if allowed and not (allowed[0].tool.read_only and tool and tool.read_only):
            break  # a write runs alone
        if progress.waiting or (progress.child and progress.child.waits()):
            blocked = True
        elif isinstance(verdict := await _judge(run, progress, tool), _Ask):
            run.ask(progress, *verdict)
            blocked = True
        elif blocked:
            continue  # calls keep their order; we only look ahead to put all questions at once
        elif isinstance(verdict, CallFinished):
            await finish(run, verdict)
        else:
            allowed.append(verdict)
    return allowed


async def _judge(
    run: Run, progress: CallState, tool: Tool | None
) -> ValidatedCall | _Ask | CallFinished:
    state, started = run.state, progress.started
    if progress.decided and progress.decided.verdict != "approved":
        return close(progress, "", untrusted=bool(tool and tool.untrusted))
    if progress.in_flight and not _safe_to_repeat(progress, tool):
        return _Ask("in_doubt", UNKNOWN)
    try:
        job = _job(run, progress, tool)
    except ValueError as error:
        return close(progress, str(error))

    if progress.asked and progress.decided:
        why = None if progress.asked.definition == job.tool.definition else CHANGED
    elif started and started.effect == job.tool.effect:
        why = None  # it had passed the gate before the run was interrupted
    elif _is_done_already(run, job):
        # The first time, the model is told so. If it asks on a later step, a person decides.
        if state.writes.told_done_step in (None, state.spent.steps):
            return job.result(ALREADY_DONE, "already_done")
        why = REPEATED
    else:
        why = await _needs_approval(run, job)
    return _Ask("approval", why) if why else job


def _job(run: Run, progress: CallState, tool: Tool | None) -> ValidatedCall:
    """Raises ValueError, with words for the model, if the call may not be made."""
    state, unparsed = run.state, progress.call.unparsed
    if tool is None:
        names = ", ".join(spec.name for spec in run.toolset.setup.tools)
        raise ValueError(f"There is no tool {progress.call.name[:80]!r}. Use one of: {names}.")
    if state.repeats.answer_only:
        raise ValueError("No tool may be called now. Give your answer.")
    if not run.toolset.setup.parallel and progress is not state.turn_calls[0]:
        raise ValueError("Only one call a turn is allowed. Make this one next if need be.")
    for extension in run.toolset.extensions:
        if why := extension.refusal(state, tool):
            raise ValueError(why)
    if unparsed == CUT_OFF:
        raise ValueError("The reply hit the output limit in this call. Make it again, shorter.")
    if unparsed is not None:
        # No text at all could be the start of any arguments, so a write must take none.
        harmless = tool.read_only or not tool.has_parameters
        if not (harmless and unparsed.strip() in ("", "null")):
            raise ValueError("The arguments were cut off, or are not a valid JSON object.")
    return ValidatedCall(progress, tool)


def _is_done_already(run: Run, job: ValidatedCall) -> bool:
    """It is the last write over again, or part of the last turn's writes over again."""
    state, latest = run.state, run.state.writes.latest
    if job.tool.effect != "write" or state.spent.steps <= state.writes.latest_step:
        return False
    if job.signature not in latest:
        return False
    if job.signature == latest[-1]:
        return True
    # An earlier one is a repeat only if all of that turn's writes are asked for again.
    return _asked_for(run).issuperset(latest)


def _asked_for(run: Run) -> set[str]:
    """The signatures of the latest reply's calls, worked out once for all of them."""
    step, signatures = run.asked_for
    if step != run.state.spent.steps:
        signatures = set()
        for progress in run.state.turn_calls:
            with contextlib.suppress(KeyError, ValueError):
                signatures.add(
                    ValidatedCall(progress, run.toolset.tools[progress.call.name]).signature
                )
        run.asked_for = run.state.spent.steps, signatures
    return signatures


async def _needs_approval(run: Run, job: ValidatedCall) -> str | None:
    tool, writes = job.tool, run.state.writes
    if tool.effect in ("write", "repeatable"):
        known = [writes.unsettled, writes.delegated]
        for leader in run.above:
            known += leader.state.writes.unsettled, leader.state.writes.made
        if any(job.signature in signatures for signatures in known):
            return "The same call was made before, and may already have taken effect."
        if run.state.conversation.untrusted:
            return "The conversation holds text from outsiders, which may have steered the model."
        if run.config.approve_writes:
            return "Every call that can change something needs approval."
    rule = tool.requires_approval
    try:
        if await resolved(rule(job.fresh_arguments(), run.context)) if callable(rule) else rule:
            return f"{tool.name} needs approval."
    except Exception as error:
        log.exception("The approval rule of %s failed.", tool.name)
        return f"The approval rule of {tool.name} failed with {type(error).__name__}."
    return None


def ask_about_interrupted_writes(run: Run) -> None:
    for progress in run.state.open_calls.values():
        tool = run.toolset.tools.get(progress.call.name)
        if progress.in_flight and not (progress.waiting or _safe_to_repeat(progress, tool)):
            run.ask(progress, "in_doubt", UNKNOWN)


def _safe_to_repeat(progress: CallState, tool: Tool | None) -> bool:
    assert progress.started
    then, now = progress.started.effect, tool.effect if tool else "write"
    return then in ("read", "managed") or (then == "repeatable" and now == "repeatable")


def close(progress: CallState, why: str, *, untrusted: bool = False) -> CallFinished:
    """The result of a call that is not going to run, or not again."""
    call, decided = progress.call, progress.decided
    if decided and decided.verdict == "settled":
        return CallFinished(call.id, call.name, decided.text, is_json=True, untrusted=untrusted)
    if decided and decided.verdict == "denied":
        why = f"A person denied it. {decided.text}".strip()
    if child := progress.child:
        text = f"It was interrupted. {why}\n{summary.for_a_model(child)}"
        return as_result_of(child, CallFinished(call.id, call.name, text, "failed"))
    if progress.in_doubt:
        text = f"{UNKNOWN} It was interrupted and not run again. {why}"
        return CallFinished(call.id, call.name, text, "unknown", maybe_applied=True)
    return CallFinished(call.id, call.name, f"The call did not run. {why}", "refused")


def as_result_of(child: State, result: CallFinished) -> CallFinished:
    """Distrust, and the writes not to repeat, come back with a sub-agent's result."""
    untrusted = result.untrusted or child.conversation.untrusted
    return result.replace(untrusted=untrusted, writes=_writes_of(child))


def _writes_of(child: State) -> tuple[str, ...]:
    cut_off = (p.started for p in child.open_calls.values() if p.in_doubt)
    return tuple(sorted(child.writes.made.union(each.signature for each in cut_off if each)))
