"""Two requests, as a diff that a person can read."""

import difflib
import json
from operator import attrgetter

import msgspec

from plainloop._util.text import format_call
from plainloop.messages import Message, Request

MAX_LINES = 60
WIDTH = 200

# The cap on the output is left out: it follows from the budget, and not from the code.
_compared = attrgetter(
    "instructions", "tools", "messages", "answer_only", "parallel", "output_schema"
)


def between(then: Request, now: Request, model_then: str, model_now: str) -> str:
    """Show how two requests differ, or return "" if they do not."""
    if model_then == model_now and _compared(then) == _compared(now):
        return ""
    return _diff(_parts(then, model_then), _parts(now, model_now))


def between_results(then: str, now: str) -> str:
    return _diff({"result": then}, {"result": now})


def _diff(old: dict[str, str], new: dict[str, str]) -> str:
    lines = []
    for part in old | new:
        diff = difflib.unified_diff(_lines(old.get(part)), _lines(new.get(part)), n=2, lineterm="")
        lines += [f"@@ {part} @@" if line.startswith("@@") else line for line in list(diff)[2:]]
    if not lines:  # as a schema that holds a tuple does, once it has been through JSON
        return ""
    more = [f"({len(lines) - MAX_LINES} more lines)"] if len(lines) > MAX_LINES else []
    return "\n".join(["--- recorded", "+++ today", *lines[:MAX_LINES], *more])


def _parts(request: Request, model: str) -> dict[str, str]:
    options = {name: getattr(request, name) for name in ("answer_only", "parallel")}
    return {
        "model": f"model: {model}",
        "instructions": request.instructions,
        "tools": "\n".join(spec.name for spec in request.tools),
        **{f"tool {t.name}": f"{t.description}\n{_json(t.schema)}" for t in request.tools},
        "messages": "\n".join(map(_message, request.messages)),
        "options": _json(options | {"output": request.output_schema}),
    }


def _lines(text: str | None) -> list[str]:
    """Split a text into lines, and cut long ones up, so that the change in it can be found."""
    lines = text.split("\n") if text else []
    return [line[n : n + WIDTH] for line in lines for n in range(0, len(line) or 1, WIDTH)]


def _message(message: Message) -> str:
    lines = [f"{message.role}{'' if message.ok else ' (failed)'}: {message.text}"]
    lines += [f"({call.id}) {format_call(call.name, call.arguments)}" for call in message.calls]
    lines += [repr(part) for part in (*message.media, message.reasoning) if part]
    return "\n".join(lines)


def _json(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value), ensure_ascii=False, indent=1)
