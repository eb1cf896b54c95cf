"""What the model is told of a script. It cannot hide from the model what became of its writes."""

from plainloop._util.text import format_call, one_line
from plainloop.extensions.code_mode.sandbox import Outcome
from plainloop.state import CallState, State

MAX_LISTED = 50

NOTHING_SHOWN = "The script ended, and showed nothing. To see a value, put it on the last line."
MEND = "You can call run_code again with a corrected script."
AWAIT = "Write `await` before each call."


def report(state: State, outcome: Outcome) -> tuple[str, bool]:
    """Return the text, and whether it is JSON."""
    calls = [call for *_, call in state.walk() if not call.child]
    done = [call for call in calls if call.write == "returned"]
    shows_nothing = outcome.value is None and not outcome.printed.strip()

    notes = []
    if outcome.error:
        notes.append(f"The script failed.\n{outcome.error}")
        notes += _section("These writes had already run, so do not repeat them", done)
        notes += [] if done else ["No write of this script had succeeded."]
    elif shows_nothing:
        notes += [NOTHING_SHOWN, *_section("These writes ran", done)]
    if outcome.unawaited:
        notes.append(f"Never awaited, and so not run: {', '.join(outcome.unawaited)}. {AWAIT}")
    notes += _section("These calls did not go as written", list(filter(_went_astray, calls)))

    if outcome.error:
        notes.append(MEND)

    parts = [outcome.printed.rstrip(), outcome.value or "", *notes]
    text = "\n".join(filter(None, parts))
    return text, outcome.is_json and text == outcome.value


def _went_astray(call: CallState) -> bool:
    """Tell whether a call was kept back, was changed by a person, or is a write that failed."""
    if call.corrected or call.write not in (None, "returned"):
        return True
    return call.finished is not None and call.finished.status in ("refused", "already_done")


def _section(title: str, calls: list[CallState]) -> list[str]:
    lines = [f"- {_spell(call)}" for call in calls[:MAX_LISTED]]
    if len(calls) > MAX_LISTED:
        lines.append(f"- and {len(calls) - MAX_LISTED} more, up to {_spell(calls[-1])}")
    return [f"{title}:", *lines] if lines else []


def _spell(call: CallState) -> str:
    made = one_line(format_call(call.call.name, call.call.arguments), 200)
    return f"{made} -> {one_line(call.as_message().text, 400)}"
