"""The runtime's own tools, which every agent has."""

from collections.abc import Callable
from typing import Any

from plainloop import compaction
from plainloop._util.text import head
from plainloop.errors import Stop
from plainloop.events import CallFinished
from plainloop.execute import ManagedTool
from plainloop.messages import Call, Json
from plainloop.run import Run


class Builtin(ManagedTool):
    builtin = True

    description = ""
    schema: Json = {}

    def __init__(self, name: str, description: str, schema: Json, fn: Callable[..., Any]) -> None:
        super().__init__(name, description, schema, fn)
        # As they are written, and checked only on use, to keep that out of every cold start.
        self.description = description
        self.schema = schema


async def _escalate(run: Run, call: Call, /, reason: object = "", **more: object) -> None:
    text = "A person was told. If you are reading this, they want you to try again."
    run.record(CallFinished(call.id, call.name, text, "runtime"))
    said = " ".join(str(part) for part in (reason, *more.values()) if part)
    raise Stop(f"The model gave up: {said or 'it gave no reason.'}", "asked")


async def _read_result(run: Run, call: Call, /, call_id: str, offset: int = 0, **_: object) -> None:
    conversation, start = run.state.conversation, int(offset)
    whole = conversation.results.get(call_id)
    if whole is None:
        text = "No result has that call_id. Use the one in the marker of the shortened result."
        run.record(CallFinished(call.id, call.name, text, "refused"))
        return
    page = head(whole[start:], compaction.result_limit(conversation) - 30)
    end = start + len(page)
    more = f'\n[More: read_result(call_id="{call_id}", offset={end})]'
    text = page + (more if end < len(whole) else "\n[End of the result.]")
    run.record(CallFinished(call.id, call.name, text, "runtime"))


class _Escalate(Builtin):
    def validate(self, arguments: Json) -> dict[str, Any]:
        return dict(arguments)  # a model that gives up is heard, however it puts it


ESCALATE = _Escalate(
    "escalate",
    "Give up and hand over to a person. Use it only if the goal cannot be reached.",
    {
        "type": "object",
        "properties": {"reason": {"type": "string", "description": "What is missing."}},
        "required": ["reason"],
    },
    _escalate,
)

READ_RESULT = Builtin(
    "read_result",
    "Read more of a tool result that was shortened.",
    {
        "type": "object",
        "properties": {"call_id": {"type": "string"}, "offset": {"type": "integer", "minimum": 0}},
        "required": ["call_id"],
    },
    _read_result,
).marked(read_only=True)
