"""A run in words for a support person. It is built from the journal, with no model call."""

from plainloop._util.text import format_call, one_line
from plainloop.state import CallState, State

MAX_TRIED = 12

_NEXT = {
    "steps": "Resume it with a larger max_steps, or finish by hand.",
    "cost": "Resume it with a larger max_cost_cents, or finish by hand.",
    "tokens": "Resume it with a larger max_tokens, or finish by hand.",
    "time": "Resume it with a larger max_seconds, or finish by hand.",
    "repeating": "Check why the results above do not change. Then resume it, or finish by hand.",
    "context": "Start again with a shorter goal, or resume it on a model with a larger window.",
    "model_error": "Fix the cause above, or wait until the provider recovers. Then resume it.",
    "asked": "Supply what is missing and resume it, or finish by hand.",
    "guard": "Review what the guard stopped before you resume it.",
    "cancelled": "Resume it if it should go on.",
    "crashing": "Find out why its process keeps dying, starting with the call not done yet.",
    "superseded": "Nothing. The conversation went on in a later run.",
}


def write(state: State) -> str:
    ended = state.ended
    status = (ended.outcome if ended else "running") + (
        f" ({ended.reason})" if ended and ended.reason else ""
    )
    goal = one_line(state.goal.text, 500) if state.goal else "(withheld by a guard)"
    lines = [f"Run {state.id}: {status}.", f"Goal: {goal}"]
    lines += _section("Plan", [one_line(step, 300) for step in str(state.plan or "").splitlines()])
    lines += _account(state)

    unfinished = [(prefix, p) for prefix, _, p in state.walk(open_only=True) if not p.child]
    waiting = [(prefix + p.waiting.id, p.call, p.waiting) for prefix, p in unfinished if p.waiting]
    asks = [f"[{key}] {format_call(c.name, c.arguments)}: {asked.why}" for key, c, asked in waiting]
    lines += _section("Waiting for a person", asks)
    lines += _section(
        "Not done yet", [_call(p) for _, p in unfinished if not (p.waiting or p.in_doubt)]
    )
    if ended and ended.reason:
        lines.append(f"Missing: an answer. {one_line(ended.detail, 1000)}")
    lines.append(f"Spent: {spending(state)}")
    if ended and ended.reason:
        lines.append(f"Next: {_NEXT[ended.reason]}")
    elif waiting:
        doubt = any(asked.kind == "in_doubt" for *_, asked in waiting)
        settle = " For an unknown outcome, find out what happened and record it." if doubt else ""
        lines.append(f"Next: Approve or deny each waiting call by its id.{settle}")
    return "\n".join(lines)


def for_a_model(state: State) -> str:
    """What a director hears of a sub-agent that did not finish. No id or figure varies in it."""
    return "\n".join([*_account(state), one_line(state.ended.detail if state.ended else "", 500)])


def _account(state: State) -> list[str]:
    calls = [progress for *_, progress in state.walk()]
    tried = [p for p in calls if p.finished and p.finished.status != "runtime"]
    earlier = [f"({len(tried) - MAX_TRIED} earlier calls)"] if len(tried) > MAX_TRIED else []
    writes = [p for p in calls if p.started and p.started.effect in ("write", "repeatable")]
    changed = [_outcome(p) for p in writes if p.finished and p.finished.ok]
    unknown = [_call(p) for p in writes if p.in_doubt]
    return [
        *_section("Tried and found", earlier + list(map(_outcome, tried[-MAX_TRIED:])), "nothing"),
        *_section("Changed", changed, "nothing for certain" if unknown else "nothing"),
        *_section("Outcome unknown, so check before repeating", unknown),
    ]


def spending(state: State) -> str:
    spent = state.total()
    about = "at most " if spent.estimated else ""
    cost = "price unknown" if spent.unpriced else f"{about}{spent.cents:.2f} cents"
    steps = f"{spent.steps} step{'s' * (spent.steps != 1)}"
    return f"{steps}, {about}{spent.usage.total_tokens:,} tokens, {cost}, {state.seconds:.1f} s"


def _section(title: str, items: list[str], otherwise: str | None = None) -> list[str]:
    if items:
        return [f"{title}:", *(f"  - {item}" for item in items)]
    return [f"{title}: {otherwise}"] if otherwise else []


def _call(progress: CallState) -> str:
    return one_line(format_call(progress.call.name, progress.call.arguments), 300)


def _outcome(progress: CallState) -> str:
    assert progress.finished
    return (
        f"{_call(progress)} -> {one_line(progress.finished.digest or progress.finished.text, 200)}"
    )
