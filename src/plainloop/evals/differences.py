"""Two requests, as a diff that a person can read."""

import difflib
import json
from operator import attrgetter

import msgspec

from plainloop.messages import Message
from plainloop.protocol import Request
from plainloop.text import spell_call

MAX_LINES = 60
WIDTH = 200

# The cap on the output is left out: it follows from the budget, and not from the code.
_compared = attrgetter(
    "instructions", "tools", "messages", "answer_only", "parallel", "output_schema"
)


def between(then: Request, now: Request, model_then: str, model_now: str) -> str:
    """Empty if they are the same."""
    if model_then == model_now and _compared(then) == _compared(now):
        return ""
    old, new = _lines(then, model_then), _lines(now, model_now)
    if old == new:  # as a schema that holds a tuple does, once it has been through JSON
        return ""
    lines: list[str] = ["--- recorded", "+++ today"]
    for group in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(2):
        changed = next(start for tag, start, *_ in group if tag != "equal")
        lines.append(f"@@ {old[min(changed, len(old) - 1)][0]} @@")
        for tag, start, stop, new_start, new_stop in group:
            marked = [(" " if tag == "equal" else "-", old[start:stop])]
            marked += [] if tag == "equal" else [("+", new[new_start:new_stop])]
            lines += [mark + text for mark, part in marked for _, text in part]
    more = [f"({len(lines) - MAX_LINES} more lines)"] if len(lines) > MAX_LINES else []
    return "\n".join(lines[:MAX_LINES] + more)


def _lines(request: Request, model: str) -> list[tuple[str, str]]:
    """Each with the part of the request that it is in."""
    options = {name: getattr(request, name) for name in ("answer_only", "parallel")}
    parts = [("model", f"model: {model}"), ("instructions", request.instructions)]
    parts += [
        (f"tool {spec.name}", f"tool {spec.name}: {spec.description}\n{_json(spec.schema)}")
        for spec in request.tools
    ]
    parts += [(f"message {n}", _message(m)) for n, m in enumerate(request.messages, 1)]
    parts.append(("options", _json(options | {"output": request.output_schema})))
    return [
        (part, line[start : start + WIDTH])
        for part, text in parts
        for line in text.split("\n")
        for start in range(0, len(line) or 1, WIDTH)
    ]


def _message(message: Message) -> str:
    lines = [f"{message.role}{'' if message.ok else ' (failed)'}: {message.text}"]
    lines += [f"({call.id}) {spell_call(call.name, call.arguments)}" for call in message.calls]
    lines += [repr(part) for part in (*message.media, message.reasoning) if part]
    return "\n".join(lines)


def _json(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value), ensure_ascii=False, indent=1)
