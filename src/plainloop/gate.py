"""The gate. Every call passes it, and is run, is refused, or waits as an open item."""

import itertools
import logging
from typing import NamedTuple

from plainloop import writes
from plainloop._util.aio import FAILURES, pass_on_cancellation, resolved
from plainloop._util.redaction import redact
from plainloop._util.text import format_call, one_line
from plainloop.errors import ToolError
from plainloop.events import WAITS, Approver, CallFinished, Cause, Received
from plainloop.execute import finish
from plainloop.messages import CUT_OFF, LEAKED
from plainloop.run import Run, ValidatedCall
from plainloop.state import UNKNOWN, CallState, settled_result
from plainloop.tools.context import Approval
from plainloop.tools.tool import Tool

log = logging.getLogger("plainloop")

OVERTAKEN = "The user sent a new message first."
BEFORE_ANSWER = "It was chosen before the user's answer. Make it again if that answer allows."
_EXPLANATIONS = {
    "rule": "{} needs approval.",
    "stated": "{}",
    "rule_failed": "The approval rule of {} failed with {}.",
    "untrusted": "The conversation holds text from outsiders, which may have steered the model.",
    "every_write": "Every call that can change something needs approval.",
    "overtaken": OVERTAKEN,
    "changed": (
        "The tool's definition changed while the call was waiting, so it needs a new approval."
    ),
    "insists": (
        "The same call has already succeeded, and the model insists on making it again. If it is "
        "meant to repeat, mark the tool repeatable=True or once=False, or read_only=True if it "
        "changes nothing."
    ),
    "may_have_happened": "The same call was made before, and may already have taken effect.",
    "other_doubt": "{} may already have taken effect.",
    "once": "{} has been called with this {} before, in run {}.",
}


class _NeedsApproval(NamedTuple):
    """The details of the item to open: see `Asked`."""

    why: str
    causes: tuple[Cause, ...]
    approver: Approver
    approvers: tuple[Approver, ...]
    signature: str
    repeats: tuple[str, ...]
    held_by_doubt: bool


async def next_calls(run: Run) -> list[ValidatedCall]:
    """Judge the open calls, and return those that may run now: one write, or some reads."""
    allowed: list[ValidatedCall] = []
    blocked = False  # calls keep their order; we look ahead only to open all items at once
    for call in list(run.state.open_calls.values()):
        tool = run.tool_of(call)
        if allowed and not (allowed[0].tool.read_only and tool and tool.read_only):
            break  # a write runs alone
        if call.in_doubt and not (call.waiting or is_safe_to_repeat(call, tool)):
            run.ask(call, "in_doubt", UNKNOWN)
        if call.waiting or (call.child and call.child.waits()):
            blocked = True
            continue

        verdict = await _judge(run, call, tool)
        if isinstance(verdict, _NeedsApproval):
            run.ask(call, "approval", **verdict._asdict())
            blocked = True
        elif isinstance(verdict, ValidatedCall):
            if not blocked:
                allowed.append(verdict)
        # A refusal waits behind an open item, unless no decision on that item could change it.
        elif not blocked or call.decided or verdict.repeats:
            await finish(run, verdict)
    return allowed


async def _judge(
    run: Run, call: CallState, tool: Tool | None
) -> ValidatedCall | _NeedsApproval | CallFinished:
    if call.is_closed_by_decision:
        return closing_result(call, "", untrusted=bool(tool and tool.untrusted))
    try:
        validated = _validate(run, call, tool)
        holds: CallFinished | list[writes.Hold] = []
        if validated.tool.effect in ("write", "repeatable"):
            validated, holds = await run.config.effects.review(run, validated, writes.review)
        if isinstance(holds, CallFinished):
            return holds
        return await _missing_approval(run, validated, holds) or validated
    except ToolError as refusal:
        return closing_result(call, redact(str(refusal)))


def _validate(run: Run, call: CallState, tool: Tool | None) -> ValidatedCall:
    """Raise ToolError, with words for the model, if the call may not be made."""
    if tool is None:
        names = ", ".join(spec.name for spec in run.toolset.setup.tools)
        raise ToolError(f"There is no tool {call.call.name[:80]!r}. Use one of: {names}.")
    if not call.started:
        _check_timing(run, call)
    if call.overtaken and call.by_model and not (tool.read_only or call.child or call.in_doubt):
        raise ToolError(OVERTAKEN)
    if not tool.read_only and _was_chosen_before_an_answer(run, call):
        raise ToolError(BEFORE_ANSWER)
    unparsed = call.call.unparsed
    if unparsed == CUT_OFF:
        raise ToolError("The reply hit the output limit in this call. Make it again, shorter.")
    if unparsed == LEAKED:
        raise ToolError(
            "It was written into your text. Make it as a tool call, with no other text."
        )
    if unparsed is not None:
        # No text at all could be the start of any arguments, so a write must take none.
        harmless = tool.read_only or not tool.has_parameters
        if not (harmless and unparsed.strip() in ("", "null")):
            raise ToolError("The arguments were cut off, or are not a valid JSON object.")
    try:
        arguments = tool.validate(call.call.arguments)
    except ValueError as error:
        raise ToolError(str(error)) from None
    for extension in () if call.started else run.config.extensions:
        if why := extension.check_call(run, call.call.copy(), tool):
            raise ToolError(why)
    return ValidatedCall(call, tool, arguments)


def _check_timing(run: Run, call: CallState) -> None:
    """Refuse a call that the run's own rules do not allow now."""
    if call.refusal is not None:
        raise ToolError(call.refusal)
    if run.state.loops.answer_only:
        raise ToolError("No tool may be called now. Give your answer.")
    if not run.toolset.setup.parallel and call is not run.state.turn_calls[0]:
        raise ToolError("Only one call a turn is allowed. Make this one next if need be.")


def _was_chosen_before_an_answer(run: Run, call: CallState) -> bool:
    """Tell whether a call was queued behind a question, with no person to judge it."""
    if call.asked or call.started or not call.by_model or call is run.state.turn_calls[0]:
        return False
    ahead = list(itertools.takewhile(lambda each: each is not call, run.state.turn_calls))
    ahead += [inner for each in ahead if each.child for *_, inner in each.child.walk()]
    return any(each.result_is_an_answer and each.decided for each in ahead)


async def _missing_approval(
    run: Run, validated: ValidatedCall, holds: list[writes.Hold]
) -> _NeedsApproval | None:
    """Find the next person who must agree to the call, if there is one."""
    call, tool = validated.state, validated.tool
    asked = call.asked
    has_begun = call.started is not None and call.started.effect == tool.effect
    approved_as = asked.definition if asked and call.agreed else ""
    changed = approved_as and not tool.is_defined_as(approved_as)
    # A call that was interrupted has passed the gate once, as it now stands.
    required = {} if has_begun and not call.corrected else await _required(run, validated)
    if not (required or holds or asked):
        return None

    # Keep the approvers that were required before, even if the arguments or the rule have changed.
    if asked and not asked.held_by_doubt:
        before = asked.causes or (Cause("stated", (asked.why,)),)
        earlier = dict.fromkeys(asked.approvers, before)
        if "user" in earlier and asked.approver == "staff":  # those reasons are not for the user
            earlier["user"] = (Cause("rule", (tool.name,)),)
        required = earlier | required
    agreed = call.agreed
    if changed:
        required = dict.fromkeys([*required, *agreed], (Cause("changed"),))
        agreed = ()
    missing = {each: causes for each, causes in required.items() if each not in agreed}
    only_doubts = not missing and all(hold.is_doubt for hold in holds)
    if holds:
        held_by = [hold.cause for hold in holds[: writes.MAX_LISTED]]
        missing["staff"] = tuple(dict.fromkeys([*held_by, *missing.get("staff", ())]))
    if not missing:
        return None
    approver, causes = next(iter(missing.items()))
    return _NeedsApproval(
        why=explain(causes),
        causes=causes,
        approver=approver,
        approvers=tuple(required | missing),
        signature=validated.signature,
        repeats=(*(call.allowed_repeats or ()), *(hold.attempt for hold in holds)),
        held_by_doubt=only_doubts,
    )


def explain(causes: tuple[Cause, ...]) -> str:
    return " ".join(_EXPLANATIONS[cause.kind].format(*cause.details) for cause in causes)


async def _required(run: Run, call: ValidatedCall) -> dict[Approver, tuple[Cause, ...]]:
    """List who must agree to the call, in order, each with the reasons that they are given."""
    required: dict[Approver, tuple[Cause, ...]] = {}
    if call.tool.requires_approval:
        required = await _apply_rule(run, call)
    if call.tool.effect in ("write", "repeatable"):
        if run.state.conversation.untrusted:
            required["staff"] = (Cause("untrusted"), *required.get("staff", ()))
        elif call.state.overtaken:  # no model chose it, so none can think again
            required.setdefault("staff", (Cause("overtaken"), _latest_message(run)))
        elif run.config.approve_writes:
            required.setdefault("staff", (Cause("every_write"),))
    return required


def _latest_message(run: Run) -> Cause:
    """Quote it for the approver, since an item lists only what is said after it opens."""
    latest = next(each for each in reversed(run.state.events) if isinstance(each, Received))
    return Cause("stated", (f'"{one_line(latest.text, 500)}"',))


async def _apply_rule(run: Run, call: ValidatedCall) -> dict[Approver, tuple[Cause, ...]]:
    rule = call.tool.requires_approval
    try:
        if callable(rule):
            arguments = call.tool.validate(call.call.arguments)  # a copy that it may change
            rule = await resolved(rule(arguments, run.context_of(call.state)))
    except ToolError:
        raise
    except FAILURES as error:
        pass_on_cancellation(error)
        log.exception("The approval rule of %s failed.", call.tool.name)
        return {"staff": (Cause("rule_failed", (call.tool.name, type(error).__name__)),)}
    if not rule:
        return {}
    approval = rule if isinstance(rule, Approval) else Approval("staff")
    cause = Cause("stated", (approval.why,)) if approval.why else Cause("rule", (call.tool.name,))
    return dict.fromkeys(approval.approvers, (cause,))


def is_safe_to_repeat(call: CallState, tool: Tool | None) -> bool:
    """Tell whether an interrupted write may simply run again."""
    was_repeatable = call.started is not None and call.started.effect == "repeatable"
    return was_repeatable and tool is not None and tool.effect == "repeatable"


def closing_result(call: CallState, why: str, *, untrusted: bool = False) -> CallFinished:
    """Make the result of a call that is not going to run, or not again."""
    call_id, name, decided = call.call.id, call.call.name, call.decided
    if decided and decided.verdict == "settled" and call.is_closed_by_decision:
        if call.asked and call.asked.approver == "user":
            # An answer is the user's own words. What their client reports can be anyone's.
            untrusted = call.asked.kind != "question"
        return settled_result(call.call, decided).replace(untrusted=untrusted)
    if decided and decided.verdict == "denied":
        why = f"A person denied it. {decided.text}".strip()
    elif decided and decided.verdict == "withdrawn":
        why = decided.text

    if child := call.child:
        changed = [each.call for *_, each in child.walk() if each.write in ("returned", "doubt")]
        listed = "; ".join(one_line(format_call(c.name, c.arguments), 200) for c in changed[-20:])
        text = f"It was interrupted. {why}\nIt had made these writes: {listed or 'none'}."
        return CallFinished(call_id, name, text, "failed", untrusted=child.conversation.untrusted)
    if call.write == "failed" and call.asked and call.asked.continuation:
        text = f"It stopped at its question, and may have done a part of its work. {why}"
        return CallFinished(call_id, name, text, "failed")
    if call.write in ("running", "doubt", "failed"):
        text = f"{UNKNOWN} It was interrupted and not run again. {why}"
        return CallFinished(call_id, name, text, "unknown", maybe_applied=True)
    if call.asked and call.asked.kind in WAITS:
        return CallFinished(call_id, name, f"The wait ended with no result. {why}", "failed")
    return CallFinished(call_id, name, f"The call did not run. {why}", "refused")
