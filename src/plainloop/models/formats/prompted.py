"""Tools for a model without function calling: described, called and answered in plain text."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from plainloop._util.text import measure
from plainloop.messages import Call, Json, Message, Request, ToolSpec
from plainloop.models.formats.markup import CALL, END_CALL
from plainloop.models.formats.turns import alternate

# The tags and the list of calls are those that SmolLM2 was trained on. Larger models follow any.
INTRODUCTION = """\
You can call functions. Read the question and the list of functions, then make the one or more \
function calls that the question needs.
If no function fits the question, say so and make no call. If the question does not give a \
required parameter, say that instead."""
FORMAT = """\
To call them, reply in exactly this format, with the right parameter types and no other text. \
If no call is needed, answer in plain words.
<tool_call>[
{"name": "first_function", "arguments": {"parameter1": "value1", "parameter2": "value2"}},
... (further calls, if needed)
]</tool_call>"""
ONE_CALL = "Make at most one call in a reply."
AFTER_RESULTS = "If my request needs another call, make it. If not, tell me what you found or did."

# A small model picks from whatever <tools> holds, so these get one line each outside it.
SELDOM_NEEDED = ("escalate", "read_result")
SELDOM_FORMAT = """\
Answer in plain words. Only if you must call a function, write \
<tool_call>[{"name": "...", "arguments": {...}}]</tool_call>"""

_OUR_TAGS = re.compile(r"<(?=\s*/?\s*tool(?:s|_call|_result)\b)", re.IGNORECASE)


def rewrite(request: Request) -> Request:
    """Return the request with no `tools`, and only user and assistant turns that alternate."""
    key = rewrite, request.parallel, *request.learned  # a lesson may change the earlier turns
    before, done = request.cache.get(key, (None, 0))
    new = request.messages[done:]
    if before is None or (new and new[0].role != "assistant"):  # then the last turn grows
        instructions = [request.instructions, *(_present(request) if request.tools else ())]
        before, new = Request("\n\n".join(filter(None, instructions)), ()), request.messages
    turns = alternate([*before.messages, *_as_text(new)])
    plain = request.replace(
        instructions=before.instructions, messages=turns, tools=(), cache=before.cache
    )
    request.cache[key] = plain, len(request.messages)
    return plain


@functools.cache
def overhead() -> int:
    """Return twice our estimate of the words that present the tools."""
    bare = Request("", (), (ToolSpec("tool", "", {}),), parallel=False)
    return 2 * measure(rewrite(bare).instructions).tokens


def _present(request: Request) -> list[str]:
    seldom = [tool for tool in request.tools if tool.builtin and tool.name in SELDOM_NEEDED]
    listed = [_describe(tool) for tool in request.tools if tool not in seldom]
    mentions = "\n".join(map(_mention, seldom))
    if not listed:  # shown an empty list, a small model refuses every question
        return [mentions, SELDOM_FORMAT]
    return [
        INTRODUCTION,
        mentions,
        f"These tools are available:\n<tools>{_json(listed)}</tools>",
        FORMAT,
        "" if request.parallel else ONE_CALL,
    ]


def _mention(tool: ToolSpec) -> str:
    parameters = ", ".join(tool.schema.get("properties", ()))
    return f"Built-in function {tool.name}({parameters}): {tool.description}"


def _describe(tool: ToolSpec) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    return {"type": "function", "function": function}


def _as_text(messages: Sequence[Message]) -> Iterator[Message]:
    names = {call.id: call.name for message in messages for call in message.calls}
    for message, following in zip_longest(messages, messages[1:]):
        if message.role == "assistant":
            text = "\n".join(filter(None, [message.text, _format_calls(message.calls)]))
            yield message.replace(text=text, calls=())
        elif message.role == "tool":
            text = _result(names.get(message.call_id, ""), message)
            if not following or following.role != "tool":
                text += f"\n\n{AFTER_RESULTS}"
            yield Message("user", text, message.source, media=message.media)
        else:
            yield message.replace(role="user")


def _format_calls(calls: Sequence[Call]) -> str:
    listed = [{"name": call.name, "arguments": call.unparsed or call.arguments} for call in calls]
    return CALL + _json(listed) + END_CALL if calls else ""


def _result(name: str, message: Message) -> str:
    failed = "" if message.ok else ' failed="true"'
    text = _OUR_TAGS.sub("&lt;", message.text)
    return f"<tool_result name={_json(name)}{failed}>\n{text}\n</tool_result>"


def _json(value: object) -> str:
    return _OUR_TAGS.sub(r"\\u003c", json.dumps(value, ensure_ascii=False))
