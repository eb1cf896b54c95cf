"""Tools for a model without function calling: described, called and answered in plain text."""

import json
import re
from collections.abc import Iterator, Sequence

from plainloop.messages import Call, Json, Message, ToolSpec
from plainloop.models.markup import CALL, END_CALL
from plainloop.protocol import Request

TOOLS = """\
You can call functions. Read the question and the list of functions, then make the one or more \
function calls that the question needs.
If no function fits the question, say so and make no call. If the question does not give a \
required parameter, say that instead.

These tools are available:
<tools>{tools}</tools>

To call them, reply in exactly this format, with the right parameter types and no other text.
<tool_call>[
{{"name": "first_function", "arguments": {{"parameter1": "value1", "parameter2": "value2"}}}},
... (further calls, if needed)
]</tool_call>"""
ONE_CALL = "\nMake at most one call in a reply."

_OUR_TAGS = re.compile(r"<(?=\s*/?\s*tool(?:s|_call|_result)\b)", re.IGNORECASE)


def rewrite(request: Request) -> Request:
    """The same request with no `tools`, and only user and assistant turns that alternate."""
    instructions = [request.instructions]
    if request.tools:
        tools = _json([_describe(tool) for tool in request.tools])
        instructions.append(TOOLS.format(tools=tools) + ("" if request.parallel else ONE_CALL))
    turns: list[Message] = []
    for message in _as_text(request.messages):
        if turns and turns[-1].role == message.role:
            turns[-1] = _join(turns[-1], message)
        else:
            turns.append(message)
    # The last turn can grow, so what a client has encoded for this conversation is no use.
    return request.replace(
        instructions="\n\n".join(filter(None, instructions)), messages=turns, tools=(), cache={}
    )


def _describe(tool: ToolSpec) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    return {"type": "function", "function": function}


def _as_text(messages: Sequence[Message]) -> Iterator[Message]:
    names = {call.id: call.name for message in messages for call in message.calls}
    for message in messages:
        if message.role == "assistant":
            text = "\n".join(filter(None, [message.text, _spell(message.calls)]))
            yield message.replace(text=text, calls=())
        elif message.role == "tool":
            text = _result(names.get(message.call_id, ""), message)
            yield Message("user", text, message.source, media=message.media)
        else:
            yield message.replace(role="user")


def _spell(calls: Sequence[Call]) -> str:
    listed = [{"name": call.name, "arguments": call.unparsed or call.arguments} for call in calls]
    return CALL + _json(listed) + END_CALL if calls else ""


def _result(name: str, message: Message) -> str:
    failed = "" if message.ok else ' failed="true"'
    text = _OUR_TAGS.sub("&lt;", message.text)
    return f"<tool_result name={_json(name)}{failed}>\n{text}\n</tool_result>"


def _json(value: object) -> str:
    return _OUR_TAGS.sub(r"\\u003c", json.dumps(value, ensure_ascii=False))


def _join(first: Message, second: Message) -> Message:
    sources = dict.fromkeys([*first.source.split(" + "), second.source])
    return first.replace(
        text=f"{first.text}\n\n{second.text}",
        source=" + ".join(filter(None, sources)),
        media=first.media + second.media,
    )
