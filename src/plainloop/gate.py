"""The gate. Every call passes it, and is run, refused, or held for a person to decide."""

import logging
from typing import Any

from plainloop import summary
from plainloop.events import Asked, CallFinished
from plainloop.replies import CUT_OFF
from plainloop.run import Run
from plainloop.state import UNKNOWN, Progress, State
from plainloop.text import one_line
from plainloop.threads import resolved
from plainloop.tools.execute import Job, finish
from plainloop.tools.tool import Tool

log = logging.getLogger("plainloop")

REPEATED = (
    "The same call has already succeeded, and the model insists on making it again. If it is "
    "meant to repeat, mark the tool repeatable=True, or read_only=True if it changes nothing."
)


async def admit(run: Run) -> list[Job]:
    """The calls that may run now: one write, or the reads up to the next write."""
    allowed: list[Job] = []
    blocked = False
    for progress in list(run.state.open_calls.values()):
        tool = run.kit.tools.get(progress.call.name)
        if allowed and not (allowed[0].tool.read_only and tool and tool.read_only):
            break
        if progress.waiting or (progress.child and progress.child.waits()):
            blocked = True
        elif isinstance(verdict := await _judge(run, progress, tool), Asked):
            run.record(verdict)
            blocked = True
        elif blocked:
            continue  # calls keep their order; we only look ahead to put all questions at once
        elif isinstance(verdict, CallFinished):
            await finish(run, verdict)
        else:
            allowed.append(verdict)
    return allowed


async def _judge(run: Run, progress: Progress, tool: Tool | None) -> Job | Asked | CallFinished:
    state, call = run.state, progress.call
    if progress.decided and progress.decided.verdict != "approved":
        return close(progress, "", untrusted=bool(tool and tool.untrusted))
    if progress.in_flight and progress.started and not _safe_to_repeat(progress, tool):
        return state.question(progress, "in_doubt", UNKNOWN, tool.definition if tool else "")

    if tool is None:
        names = ", ".join(spec.name for spec in run.kit.setup.tools)
        return close(
            progress, f"There is no tool {one_line(call.name, 80)!r}. Use one of: {names}."
        )
    if state.repeats.warnings >= 2:
        return close(progress, "No tool may be called now. Give your answer.")
    if not run.kit.setup.parallel and progress is not state.turn_calls[0]:
        return close(progress, "Only one call a turn is allowed. Make this one next if need be.")
    for extension in run.kit.extensions:
        if why := extension.refusal(state, tool):
            return close(progress, why)
    try:
        job = Job(progress, tool, _arguments(progress, tool))
    except ValueError as error:
        return close(progress, f"{error} Correct the call and make it again.")

    if progress.asked and progress.decided:
        if progress.asked.definition == tool.definition:
            return job
        why = (
            "The tool's definition changed while the call was waiting, so it needs a new approval."
        )
        return state.question(progress, "approval", why, tool.definition)
    if progress.started:  # it had passed the gate before the run was interrupted
        return job
    repeats, step = state.repeats, state.spent.steps
    if (
        tool.effect == "write"
        and job.signature == repeats.last_write
        and step > repeats.last_write_step
    ):
        if repeats.told_done_step in (None, step):
            text = "This call has already succeeded, so it was not run again. Use its result."
            return CallFinished(call.id, call.name, text, "already_done")
        return state.question(progress, "approval", REPEATED, tool.definition)
    if reason := await _needs_approval(run, job):
        return state.question(progress, "approval", reason, tool.definition)
    return job


async def _needs_approval(run: Run, job: Job) -> str | None:
    tool = job.tool
    if tool.effect in ("write", "repeatable"):
        repeats = run.state.repeats
        if job.signature in repeats.unsettled or job.signature in repeats.delegated:
            return "The same call was made before, and may already have taken effect."
        if run.state.conversation.untrusted:
            return "The conversation holds text from outsiders, which may have steered the model."
        if run.parts.approve_writes:
            return "Every call that can change something needs approval."
    rule = tool.requires_approval
    try:
        if await resolved(rule(dict(job.arguments), run.context)) if callable(rule) else rule:
            return f"{tool.name} needs approval."
    except Exception as error:
        log.exception("The approval rule of %s failed.", tool.name)
        return f"The approval rule of {tool.name} failed with {type(error).__name__}."
    return None


def _arguments(progress: Progress, tool: Tool) -> dict[str, Any]:
    unparsed = progress.call.unparsed
    if unparsed == CUT_OFF:
        raise ValueError("The reply hit the output limit in this call, so keep it shorter.")
    # No text at all could be the start of any arguments, unless the tool takes none.
    if unparsed is not None and (unparsed.strip() not in ("", "null") or tool.has_parameters):
        raise ValueError("The arguments were cut off, or are not a valid JSON object.")
    return tool.validate(progress.call.arguments)


def _safe_to_repeat(progress: Progress, tool: Tool | None) -> bool:
    assert progress.started
    then, now = progress.started.effect, tool.effect if tool else "write"
    return then in ("read", "managed") or (then == "repeatable" and now == "repeatable")


def close(progress: Progress, why: str, *, untrusted: bool = False) -> CallFinished:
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
    return result.replace(untrusted=untrusted, unsettled=child.repeats.handed_on())
