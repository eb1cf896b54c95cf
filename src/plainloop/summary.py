"""A run in words for a support person. It is built from the journal, with no model call."""

from plainloop.state import Progress, State
from plainloop.text import one_line, spell_call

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
    "superseded": "Nothing. The conversation went on in a later run.",
}


def write(state: State) -> str:
    ended, calls = state.ended, list(state.calls.values())
    status = f"{ended.outcome} ({ended.reason})" if ended and ended.reason else None
    goal = one_line(state.goal.text, 500) if state.goal else "(withheld by a guard)"
    lines = [
        f"Run {state.id}: {status or (ended.outcome if ended else 'running')}.",
        f"Goal: {goal}",
    ]

    tried = [p for p in calls if p.finished and p.finished.status != "runtime"]
    earlier = [f"({len(tried) - MAX_TRIED} earlier calls)"] if len(tried) > MAX_TRIED else []
    lines += _section(
        "Tried and found", earlier + list(map(_outcome, tried[-MAX_TRIED:])), "nothing"
    )
    writes = [p for p in calls if p.started and p.started.effect in ("write", "repeatable")]
    changed = [_outcome(p) for p in writes if p.finished and p.finished.ok]
    unknown = [_call(p) for p in writes if p.in_doubt]
    lines += _section("Changed", changed, "nothing for certain" if unknown else "nothing")
    lines += _section("Outcome unknown, so check before repeating", unknown)

    waiting = [(p, p.waiting) for p in state.open_calls.values() if p.waiting]
    asks = [
        f"[{asked.id}] {spell_call(p.call.name, p.call.arguments)}: {asked.why}"
        for p, asked in waiting
    ]
    lines += _section("Waiting for a person", asks)
    idle = [_call(p) for p in state.open_calls.values() if not (p.waiting or p.in_doubt)]
    lines += _section("Not done yet", idle)
    if ended and ended.reason:
        lines.append(f"Missing: an answer. {one_line(ended.detail, 1000)}")
    lines.append(f"Spent: {spending(state)}")
    if ended and ended.reason:
        lines.append(f"Next: {_NEXT[ended.reason]}")
    elif waiting:
        doubt = any(asked.kind == "in_doubt" for _, asked in waiting)
        settle = " For an unknown outcome, find out what happened and record it." if doubt else ""
        lines.append(f"Next: Approve or deny each waiting call by its id.{settle}")
    return "\n".join(lines)


def spending(state: State) -> str:
    spent = state.spent
    about = "at most " if spent.estimated else ""
    cost = "price unknown" if spent.unpriced else f"{about}{spent.cents:.2f} cents"
    steps = f"{spent.steps} step{'s' * (spent.steps != 1)}"
    return f"{steps}, {about}{spent.usage.total_tokens:,} tokens, {cost}, {state.seconds:.1f} s"


def _section(title: str, items: list[str], otherwise: str | None = None) -> list[str]:
    if items:
        return [f"{title}:", *(f"  - {item}" for item in items)]
    return [f"{title}: {otherwise}"] if otherwise else []


def _call(progress: Progress) -> str:
    return one_line(spell_call(progress.call.name, progress.call.arguments), 300)


def _outcome(progress: Progress) -> str:
    assert progress.finished
    return (
        f"{_call(progress)} -> {one_line(progress.finished.digest or progress.finished.text, 200)}"
    )
