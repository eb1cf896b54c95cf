"""A run in words for a support person. It is built from the journal, with no model call."""

from plainloop._util.text import format_call, one_line
from plainloop.budget import Limits
from plainloop.events import Pinned
from plainloop.items import pending_items
from plainloop.protocols import Pending
from plainloop.runs.forecast import sufficient_budget
from plainloop.state import CallState, State

MAX_TRIED = 12

_NEXT = {
    "repeating": "Check why the results above do not change. Then resume it, or finish by hand.",
    "context": "Start again with a shorter goal, or resume it on a model with a larger window.",
    "model_error": "Fix the cause above, or wait until the provider recovers. Then resume it.",
    "asked": "Supply what is missing and resume it, or finish by hand.",
    "guard": "Review what the guard stopped before you resume it.",
    "cancelled": "Resume it if it should go on.",
    "crashing": "Find out why its process keeps dying, starting with the call not done yet.",
    "quota": "Resume it once the user's quota has room again, or finish by hand.",
    "error": "Fix the error above, which is in the app's own code. Then resume it.",
    "superseded": "Nothing. The conversation went on in a later run.",
}


def summarize(state: State) -> str:
    ended = state.ended
    status: str = ended.outcome if ended else "running"
    if ended and ended.reason:
        status += f" ({ended.reason})"
    goal = one_line(state.goal.text, 500) if state.goal else "(withheld by a guard)"
    lines = [f"Run {state.id}: {status}.", f"Goal: {goal}"]
    pins = [each.message() for each in state.events if isinstance(each, Pinned) and each.in_summary]
    for source, pinned in {each.source: each for each in pins}.items():
        shown = [one_line(line, 300) for line in pinned.text.splitlines()]
        lines += _section(source.capitalize(), shown)
    lines += _account(state)

    items = pending_items(state)
    for_people = [item for item in items if item.kind not in ("event", "timer")]
    others = [item for item in items if item.kind in ("event", "timer")]
    lines += _section("Waiting for a person", list(map(_item, for_people)))
    lines += _section("Waiting", list(map(_item, others)))
    unfinished = [call for *_, call in state.walk(open_only=True) if not call.child]
    not_run = [call for call in unfinished if call.write != "returned"]
    not_done = [_call(call) for call in not_run if not (call.waiting or call.in_doubt)]
    lines += _section("Not done yet", not_done)
    if ended and ended.reason:
        lines.append(f"Missing: an answer. {one_line(ended.detail, 1000)}")
    lines.append(f"Spent: {spending(state)}")
    if advice := _advice(state, items):
        lines.append(f"Next: {advice}")
    return "\n".join(lines)


def _advice(state: State, items: list[Pending]) -> str:
    kinds = {item.kind for item in items}
    advice = []
    if state.ended and state.ended.reason in ("steps", "cost", "tokens", "time"):
        advice.append(_more_budget(state))
    elif state.ended and state.ended.reason:
        advice.append(_NEXT[state.ended.reason])
    elif kinds & {"approval", "in_doubt"}:
        advice.append("Approve or deny each waiting call by its id.")
    if "in_doubt" in kinds:
        advice.append("For an unknown outcome, find out what happened and record it.")
    if "question" in kinds:
        advice.append("The user's next message on the thread answers the question.")
    return " ".join(advice)


def _more_budget(state: State) -> str:
    enough = sufficient_budget(state)
    raised = [
        f"{name}={getattr(enough, name)}"
        for name in Limits.__annotations__
        if getattr(enough, name) > getattr(state.budget, name)
    ]
    limits = ", ".join(raised) or "a larger budget"
    return (
        f"Resume it with {limits}, or finish by hand. "
        f"At its pace so far, that is enough for {enough.max_steps} steps in all."
    )


def _item(item: Pending) -> str:
    return f"[{item.id}] {item}: {item.why}"


def for_a_model(state: State) -> str:
    """Tell a director about a sub-agent that did not finish. No id or figure varies in it."""
    return "\n".join([*_account(state), one_line(state.ended.detail if state.ended else "", 500)])


def _account(state: State) -> list[str]:
    calls = [call for *_, call in state.walk()]
    tried = [p for p in calls if p.finished and p.finished.status != "runtime"]
    earlier = [f"({len(tried) - MAX_TRIED} earlier calls)"] if len(tried) > MAX_TRIED else []
    writes = [p for p in calls if p.started and p.started.effect in ("write", "repeatable")]
    # A write that returned a Wait has started something, whatever has become of the wait.
    changed = [
        _outcome(p) for p in writes if p.write == "returned" or (p.finished and p.finished.ok)
    ]
    unknown = [_call(p) for p in writes if p.in_doubt or _was_left_unknown(p)]
    return [
        *_section("Tried and found", earlier + list(map(_outcome, tried[-MAX_TRIED:])), "nothing"),
        *_section("Changed", changed, "nothing for certain" if unknown else "nothing"),
        *_section("Outcome unknown, so check before repeating", unknown),
    ]


def _was_left_unknown(call: CallState) -> bool:
    """Tell whether a doubt was denied, which closes it and leaves its outcome unknown."""
    is_doubt = call.asked is not None and call.asked.kind == "in_doubt"
    return is_doubt and call.decided is not None and call.decided.verdict == "denied"


def spending(state: State) -> str:
    spent = state.total()
    about = "about " if spent.estimated else ""
    cost = "price unknown" if spent.unpriced else f"{about}{spent.cents:.2f} cents"
    steps = f"{spent.steps} step{'s' * (spent.steps != 1)}"
    return f"{steps}, {about}{spent.usage.total_tokens:,} tokens, {cost}, {state.seconds:.1f} s"


def _section(title: str, items: list[str], otherwise: str | None = None) -> list[str]:
    if items:
        return [f"{title}:", *(f"  - {item}" for item in items)]
    return [f"{title}: {otherwise}"] if otherwise else []


def _call(call: CallState) -> str:
    return one_line(format_call(call.call.name, call.call.arguments), 300)


def _outcome(call: CallState) -> str:
    if not call.finished:
        return f"{_call(call)} was started, and has no result yet"
    return f"{_call(call)} -> {one_line(call.finished.digest or call.finished.text, 200)}"
