"""Nothing twice: what the earlier writes of a conversation mean for a new one.

    an earlier write that    the same call again                    other arguments
    returned                 is not run; insisting needs approval   run
    waits for approval       opens no second item                   run
    was declined             runs                                   run
    is in doubt              needs approval                         need approval
    failed otherwise         needs approval                         run

For a `repeatable` tool only the last column holds, and with `once=False` none of it. With
`once=[...]`, an effect that any run in the store has claimed needs approval as well.
"""

import hmac
import math
import os
from typing import NamedTuple

import msgspec

from plainloop._util.text import format_call, one_line, short_hash
from plainloop.events import Asked, CallFinished, Cause, Ended
from plainloop.protocols import CallRecord, Journal
from plainloop.run import Run, ValidatedCall
from plainloop.state import State
from plainloop.tools.identity import effect_of, signature_of

MAX_LISTED = 5
SECRET = "secret"  # the name under which the store keeps the key of its hashes

ALREADY_DONE = "This call has already succeeded, so it was not run again. Use its result."
ALREADY_STARTED = (
    "This call has already been started, so it was not run again. Its result has not come."
)
ALREADY_WAITING = "The same call was waiting for approval already, so nobody was asked again."
MAY_HAVE_HAPPENED = Cause("may_have_happened")


class Hold(NamedTuple):
    """An earlier write because of which a call needs approval."""

    attempt: str
    cause: Cause
    is_doubt: bool = False  # if so, the hold ends when that doubt is settled


async def review(run: Run, call: ValidatedCall) -> tuple[ValidatedCall, CallFinished | list[Hold]]:
    """Give a write its idempotency key, and find what holds it back or makes it needless."""
    call = call._replace(signature=signature_of(call.tool, call.call.arguments))
    similar = await _similar_writes(run, call)
    earlier = await _not_yet_answered(run, similar) + _unfinished_in_history(run, call)
    latest_attempts = [write for write in earlier if not _has_returned_since(write, similar)]
    call = await _with_idempotency_key(run, call, latest_attempts)

    holds = []
    if call.tool.once is not False:
        for write in earlier:
            if _is_allowed(call, write.attempt, write.at):
                continue
            finding = await _compare(run, call, write)
            if isinstance(finding, CallFinished):
                return call, finding
            if finding:
                holds.append(finding)
    if owner := await _other_owner(run, call):
        names = ", ".join(call.tool.once)  # type: ignore[arg-type]
        holds.append(Hold(owner, Cause("once", (call.tool.name, names, _run_of(owner)))))
    return call, holds


async def _similar_writes(run: Run, call: ValidatedCall) -> list[CallRecord]:
    """List the conversation's writes that bear on this one, newest first."""
    await run.commit()  # the index must know of this run's latest calls
    found = await run.config.journal.similar_writes(
        run.top.state.conversation_id, call.tool.name, call.signature
    )
    return [each for each in found if (each.run_id, each.call_id) != (run.state.id, call.call.id)]


async def _not_yet_answered(run: Run, similar: list[CallRecord]) -> list[CallRecord]:
    """Leave out what had returned before an answer, since the user may ask for that anew."""
    top, earlier = run.top.state, []
    for write in similar:
        was_answered = write.top_run_id != top.id and write.at <= top.started.answered_at
        if not (was_answered and write.status == "returned") or await _is_under_way(run, write):
            earlier.append(write)
    return earlier


def _has_returned_since(write: CallRecord, similar: list[CallRecord]) -> bool:
    """Tell whether another attempt under this one's idempotency key has given it an outcome."""
    returns = [
        each.at
        for each in similar
        if each.status == "returned" and each.idempotency_key == write.idempotency_key
    ]
    # A doubt that such a return has settled counts as declined, and bears the later time.
    return any(write.status == "declined" or write.at < at for at in returns)


async def _is_under_way(run: Run, write: CallRecord) -> bool:
    """Tell whether a write still waits, or is a script's or a sub-agent's in a run that does.

    The conversation has not been told its result, so no answer can have covered it.
    """
    items = await run.config.journal.pending(run_id=write.top_run_id)
    waits = [item.id for item in items if item.kind != "in_doubt"]
    if write.run_id != write.top_run_id:
        return bool(waits)
    return any(each == write.call_id or each.startswith(f"{write.call_id}@") for each in waits)


def _unfinished_in_history(run: Run, call: ValidatedCall) -> list[CallRecord]:
    """Treat as a doubt each call of this tool that a history from elsewhere gives no outcome."""
    top = run.top.state
    if top.started.conversation:  # the store knows better
        return []
    history = top.started.history
    unknown = {message.call_id for message in history if message.role == "tool" and not message.ok}
    calls = [each for message in history for each in message.calls if each.id in unknown]
    found = []
    for each in map(run.top.toolset.resolve, calls):
        is_same_tool = each.name == call.tool.name
        if not (is_same_tool or run.top.toolset.may_call(each.name, call.tool.name)):
            continue
        try:
            signature = signature_of(call.tool, each.arguments) if is_same_tool else ""
        except ValueError:  # it cannot have run
            continue
        text = one_line(format_call(each.name, each.arguments), 200)
        found.append(
            CallRecord(
                run_id="",
                call_id=each.id,
                top_run_id="",
                conversation=top.conversation_id,
                name=call.tool.name,
                text=text,
                signature=signature,
                status="doubt",
                attempt=f"history@{each.id}",
                idempotency_key="",
                at=0,
            )
        )
    return found


async def _compare(run: Run, call: ValidatedCall, write: CallRecord) -> CallFinished | Hold | None:
    in_doubt = write.status in ("doubt", "running")
    can_be_settled = in_doubt and bool(write.run_id)
    if write.signature != call.signature:
        if in_doubt and not call.state.started:
            cause = Cause("other_doubt", (write.text,))
            return Hold(write.attempt, cause, is_doubt=can_be_settled)
        return None
    if call.tool.repeatable:
        return None
    if in_doubt or (write.status == "failed" and not _is_resumed_node(run, call, write)):
        return Hold(write.attempt, MAY_HAVE_HAPPENED, is_doubt=can_be_settled)
    if write.status == "waiting" and not call.state.asked:
        return call.result(ALREADY_WAITING, "refused", repeats=write.attempt)
    if write.status == "returned":
        return await _repeat_of_a_success(run, call, write)
    return None


def _is_resumed_node(run: Run, call: ValidatedCall, write: CallRecord) -> bool:
    """Tell whether a graph had stopped at this failure, so that a person asked for the retry."""
    if call.state.by_model or write.run_id != run.state.id:
        return False
    stops = (
        each for each in run.state.events if isinstance(each, Ended) and each.reason == "asked"
    )
    return any(stop.at > write.at for stop in stops)


async def _repeat_of_a_success(
    run: Run, call: ValidatedCall, write: CallRecord
) -> CallFinished | Hold | None:
    if not call.state.by_model:
        return await _repeat_by_a_graph(run, call, write)
    if _was_told(run.above[0].state if call.state.is_scripted else run.state, write):
        return Hold(write.attempt, Cause("insists"))
    text = ALREADY_STARTED if await _lacks_result(run, write) else ALREADY_DONE
    if since := await run.config.journal.writes_since(write.conversation, write.at):
        listed = "; ".join(each.text for each in since[-MAX_LISTED:])
        text += f" These have succeeded since: {listed}. If that makes it necessary, make the call"
        text += " again, and a person will be asked."
    return call.result(text, "already_done", repeats=write.attempt)


async def _repeat_by_a_graph(
    run: Run, call: ValidatedCall, write: CallRecord
) -> CallFinished | Hold | None:
    """Let a graph's own cycle go on, but not its retry of what it took for a failure."""
    hold = Hold(write.attempt, MAY_HAVE_HAPPENED)
    if write.run_id != run.state.id:
        return hold
    if await _lacks_result(run, write):
        return None if _is_resumed_node(run, call, write) else hold
    if not _failed_at_first(run.state, write):
        return None
    if not (call.state.asked and call.state.asked.held_by_doubt):
        return hold
    # No model is there to be told, so the retry gets the result that the doubt has come to.
    result = run.state.calls[write.call_id].finished
    assert result
    return result.replace(call_id=call.call.id, status="runtime", repeats=write.attempt)


def _failed_at_first(state: State, write: CallRecord) -> bool:
    """Tell whether a write of this run failed in doubt, before a person decided about it."""
    call = state.calls[write.call_id]
    if not (call.asked or call.reopened):
        return False
    results = (each for each in state.events if isinstance(each, CallFinished))
    return any(each.call_id == write.call_id and each.maybe_applied for each in results)


async def _lacks_result(run: Run, write: CallRecord) -> bool:
    """Tell whether a write returned a wait that is still open, or that ended with no result."""
    if write.run_id == run.state.id:
        result = run.state.calls[write.call_id].finished
        return not (result and result.ok)
    lacks = False
    for event in await run.config.journal.read(write.run_id):
        if isinstance(event, Asked) and event.call_id == write.call_id:
            lacks = event.kind in ("event", "timer", "question")
        elif isinstance(event, CallFinished) and event.call_id == write.call_id and event.ok:
            lacks = False
    return lacks


def _was_told(state: State, write: CallRecord) -> bool:
    """Tell whether the model had heard, before its latest reply, that the write was done."""
    latest = {each.call.id for each in state.turn_calls}
    earlier = [each for each in state.calls.values() if each.call.id not in latest]
    inner = [call for each in earlier if each.child for call in each.child.calls.values()]
    earlier += [call for call in inner if call.is_scripted]
    return any(each.finished and each.finished.repeats == write.attempt for each in earlier)


def _is_allowed(call: ValidatedCall, attempt: str, at: float = math.inf) -> bool:
    """Tell whether staff have approved the call in the knowledge of that earlier write."""
    asked, allowed = call.state.asked, call.state.allowed_repeats
    if not asked or "staff" not in call.state.agreed:
        return False
    if allowed is None:  # an item of format 1 lists no writes, so it covers all before it
        return at < asked.at
    return attempt in allowed


async def _with_idempotency_key(
    run: Run, call: ValidatedCall, earlier: list[CallRecord]
) -> ValidatedCall:
    """Keep the key of the same call, unless that has returned and something new is meant."""
    if started := call.state.started:
        return call._replace(idempotency_key=started.idempotency_key)
    same = [w for w in earlier if w.signature == call.signature and w.status != "waiting"]
    if not same:
        return call
    last = same[0]
    if last.status == "returned":
        is_cycle = not call.state.by_model and last.run_id == run.state.id
        if call.tool.once is False or (is_cycle and not _failed_at_first(run.state, last)):
            return call
        since = await run.config.journal.writes_since(last.conversation, last.at)
        if any(w.name == last.name and w.signature != last.signature for w in since):
            return call
    # Under the same key, a success of a repeatable tool is the outcome of those attempts too.
    doubts = [w.call_id for w in same if w.status == "doubt" and w.run_id == run.state.id]
    resolves = tuple(doubts) if call.tool.repeatable else ()
    return call._replace(idempotency_key=last.idempotency_key, resolves=resolves)


# once=[...]. The store keeps, under a keyed hash of the values, the calls that have claimed them.


async def claim_effect(run: Run, call: ValidatedCall) -> ValidatedCall | None:
    """Claim the effect that `once` names. Return None if another call has got there first."""
    effect = effect_of(call.tool, call.call.arguments)
    if effect is None:
        return call
    journal, me = run.config.journal, _owner(run, call)
    name = await _claim_name(journal, effect)
    stored = await journal.get(name)
    owners = _owners(stored)
    if me not in owners:
        if owners and not _is_allowed(call, owners[-1]):
            return None
        owners.append(me)
        if not await journal.swap(name, stored, msgspec.json.encode(owners).decode()):
            return None
    return call._replace(idempotency_key=short_hash(f"{effect} {owners.index(me)}"))


async def release_effect(run: Run, call: ValidatedCall) -> None:
    """Give up the claim of a call that did nothing."""
    effect = effect_of(call.tool, call.call.arguments)
    if effect is None:
        return
    journal = run.config.journal
    name = await _claim_name(journal, effect)
    stored = await journal.get(name)
    *others, last = _owners(stored) or [""]
    if last == _owner(run, call):  # or else a later claim rests on this one
        await journal.swap(name, stored, msgspec.json.encode(others).decode() if others else None)


async def _other_owner(run: Run, call: ValidatedCall) -> str | None:
    effect = effect_of(call.tool, call.call.arguments)
    if effect is None:
        return None
    journal = run.config.journal
    owners = _owners(await journal.get(await _claim_name(journal, effect)))
    if not owners or _owner(run, call) == owners[-1] or _is_allowed(call, owners[-1]):
        return None
    return owners[-1]


async def store_secret(journal: Journal) -> str:
    """Return the secret that all processes of a store share, and make it if there is none."""
    while (secret := await journal.get(SECRET)) is None:
        await journal.swap(SECRET, None, os.urandom(32).hex())
    return secret


async def _claim_name(journal: Journal, effect: str) -> str:
    secret = await store_secret(journal)
    return "once " + hmac.new(secret.encode(), effect.encode(), "sha256").hexdigest()


def _owners(stored: str | None) -> list[str]:
    return msgspec.json.decode(stored, type=list[str]) if stored else []


def _owner(run: Run, call: ValidatedCall) -> str:
    return f"{run.state.id}/{call.call.id}"


def _run_of(owner: str) -> str:
    return owner.partition("/")[0]
