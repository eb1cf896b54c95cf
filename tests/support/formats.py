"""The test server in all three formats. The vendors' own types judge each request."""

import functools
import itertools
import json
import re
import types
import typing
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import provider as chat
import typing_extensions
from provider import Provider, Raw, cut

USAGE = {"input": 1000, "read": 600, "written": 300, "output": 50, "reasoning": 20}
MODELS = {"chat": "test", "responses": "openai:gpt-test", "messages": "anthropic:claude-test"}

_numbers = itertools.count()


@dataclass
class Turn:
    """A reply, in no format. Its reasoning state holds the text of `thought`."""

    text: str = ""
    calls: list = field(default_factory=list)
    thought: str = ""
    finish: str = "stop"  # or "length" or "refused"


def fits(value, kind):
    """Whether JSON is of an SDK's type. Unlike pydantic, it allows no unknown key or coercion."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind in (object, typing.Any):
        return True
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, choice) for choice in arguments)
    if origin in (typing.Literal, typing_extensions.Literal):
        return value in arguments
    if typing_extensions.is_typeddict(kind):
        fields, required = _fields(kind)
        known = isinstance(value, dict) and required <= value.keys() <= fields.keys()
        return known and all(fits(item, fields[name]) for name, item in value.items())
    if origin is dict:
        return isinstance(value, dict) and all(fits(v, arguments[1]) for v in value.values())
    if origin in (list, Iterable, Sequence) or "SequenceNotStr" in str(origin):
        return isinstance(value, list) and all(fits(item, arguments[0]) for item in value)
    return type(value) is kind or (kind is float and type(value) is int)


@functools.cache
def _fields(kind):
    marked = typing_extensions.get_type_hints(kind, include_extras=True)
    required = {name for name, hint in marked.items() if typing.get_origin(hint) is typing.Required}
    return typing_extensions.get_type_hints(kind), required


def check_chat(request):
    from openai.types.chat import CompletionCreateParams

    chat.check_strictly(request)
    # Reasoning is other providers' addition to the format.
    plain = [{k: v for k, v in m.items() if k != "reasoning_content"} for m in request["messages"]]
    assert fits(request | {"messages": plain}, CompletionCreateParams)


def check_responses(request):
    from openai.types.responses import ResponseCreateParams

    assert fits(request, ResponseCreateParams)
    assert request["store"] is False and request["max_output_tokens"] >= 16
    assert all(tool["strict"] is False for tool in request.get("tools", []))
    items = request["input"]
    ids = [
        [item["call_id"] for item in items if item.get("type") == kind]
        for kind in ("function_call", "function_call_output")
    ]
    assert ids[0] == ids[1] and len(set(ids[0])) == len(ids[0])
    for item, after in itertools.pairwise([*items, {}]):
        if item.get("type") == "reasoning":
            assert item["encrypted_content"] and after.get("id"), "reasoning without its item"


def check_messages(request):
    from anthropic.types import MessageCreateParams

    assert fits(request, MessageCreateParams)
    assert request.get("thinking", {}).get("budget_tokens", 0) < request["max_tokens"]
    called = []
    for index, message in enumerate(request["messages"]):
        blocks = message["content"]
        assert blocks and message["role"] == ("user", "assistant")[index % 2]
        assert [block.get("tool_use_id") for block in blocks[: len(called)]] == called
        assert all(block["text"].strip() for block in blocks if block["type"] == "text")
        called = [block["id"] for block in blocks if block["type"] == "tool_use"]
        assert all(re.fullmatch(r"[A-Za-z0-9_-]+", call_id) for call_id in called)
    assert message["role"] == "user"


def whole(body):
    return Raw([json.dumps(body).encode()], headers={"Content-Type": "application/json"})


def named_events(*events):
    lines = [f"event: {e['type']}\ndata: {json.dumps(e, ensure_ascii=False)}\n\n" for e in events]
    return Raw([line.encode() for line in lines], headers={"Content-Type": "text/event-stream"})


def as_chat(turn, request):
    usage = {
        "prompt_tokens": USAGE["input"],
        "completion_tokens": USAGE["output"],
        "total_tokens": USAGE["input"] + USAGE["output"],
        "prompt_tokens_details": {
            "cached_tokens": USAGE["read"],
            "cache_write_tokens": USAGE["written"],
        },
        "completion_tokens_details": {"reasoning_tokens": USAGE["reasoning"]},
    }
    finish = {"length": "length", "refused": "content_filter"}.get(turn.finish)
    extra = {"reasoning_content": turn.thought} if turn.thought else {}
    sent = chat.as_response(chat.Say(turn.text or None, turn.calls, finish, usage, extra), request)
    kind = b"chat.completion.chunk" if request.get("stream") else b"chat.completion"
    envelope = b'{"id":"c","object":"%b","created":0,"model":"m","choices"' % kind
    sent.chunks = [chunk.replace(b'{"choices"', envelope, 1) for chunk in sent.chunks]
    return sent


def as_responses(turn, request):
    items, number = [], next(_numbers)
    if turn.thought:
        thought = {"type": "reasoning", "id": f"rs_{number}", "summary": []}
        items.append(thought | {"encrypted_content": turn.thought})
    if turn.text:
        content = [{"type": "output_text", "text": turn.text, "annotations": []}]
        phase = "commentary" if turn.calls else "final_answer"
        message = {"type": "message", "id": f"msg_{number}", "role": "assistant", "phase": phase}
        items.append(message | {"status": "completed", "content": content})
    for index, made in enumerate(turn.calls):
        item = {"type": "function_call", "id": f"fc_{number}_{index}", "call_id": made["id"]}
        items.append(item | {"name": made["name"], "arguments": made["arguments"]})
    reason = {"length": "max_output_tokens", "refused": "content_filter"}.get(turn.finish)
    response = {
        "id": f"resp_{number}",
        "object": "response",
        "created_at": 0,
        "model": request["model"],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "error": None,
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "output": items,
        "usage": {
            "input_tokens": USAGE["input"],
            "output_tokens": USAGE["output"],
            "total_tokens": USAGE["input"] + USAGE["output"],
            "input_tokens_details": {
                "cached_tokens": USAGE["read"],
                "cache_write_tokens": USAGE["written"],
            },
            "output_tokens_details": {"reasoning_tokens": USAGE["reasoning"]},
        },
    }
    if not request.get("stream"):
        return whole(response)

    start = response | {"status": "in_progress", "output": [], "usage": None}
    events = [("created", {"response": start})]
    for index, item in enumerate(items):
        at = {"output_index": index, "item_id": item["id"]}
        blank = {"encrypted_content": "partial", "content": [], "arguments": ""}
        opened = {name: blank.get(name, value) for name, value in item.items()}
        events.append(("output_item.added", {"output_index": index, "item": opened}))
        if item["type"] == "message":
            at |= {"content_index": 0}
            events.append(("content_part.added", at | {"part": item["content"][0] | {"text": ""}}))
            at |= {"logprobs": []}
            events += [("output_text.delta", at | {"delta": piece}) for piece in cut(turn.text)]
        for piece in cut(item.get("arguments", "")):
            events.append(("function_call_arguments.delta", at | {"delta": piece}))
        events.append(("output_item.done", {"output_index": index, "item": item}))
    events.append((response["status"], {"response": response}))
    return named_events(
        *({"type": f"response.{e[0]}", "sequence_number": n} | e[1] for n, e in enumerate(events))
    )


def as_messages(turn, request):
    blocks = []  # each whole, as a stream opens it, and its deltas
    if turn.thought:
        block = {"type": "thinking", "thinking": turn.thought, "signature": "c2ln"}
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in cut(turn.thought)]
        deltas.append({"type": "signature_delta", "signature": "c2ln"})
        blocks.append((block, block | {"thinking": "", "signature": ""}, deltas))
    if turn.text:
        deltas = [{"type": "text_delta", "text": piece} for piece in cut(turn.text)]
        blocks.append(({"type": "text", "text": turn.text}, {"type": "text", "text": ""}, deltas))
    for made in turn.calls:
        block = {"type": "tool_use", "id": made["id"], "name": made["name"], "input": {}}
        pieces = ["", *cut(made["arguments"])]
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        blocks.append((block | {"input": json.loads(made["arguments"])}, block, deltas))
    stop = {"length": "max_tokens", "refused": "refusal", "stop": "end_turn"}
    stop = (
        "tool_use" if turn.calls and turn.finish == "stop" else stop.get(turn.finish, turn.finish)
    )
    read = {
        "input_tokens": USAGE["input"] - USAGE["read"] - USAGE["written"],
        "cache_read_input_tokens": USAGE["read"],
        "cache_creation_input_tokens": USAGE["written"],
    }
    written = {
        "output_tokens": USAGE["output"],
        "output_tokens_details": {"thinking_tokens": USAGE["reasoning"]},
    }
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": request["model"]}
    if not request.get("stream"):
        content = [block for block, _, _ in blocks]
        return whole(message | {"content": content, "stop_reason": stop, "usage": read | written})

    start = message | {"content": [], "stop_reason": None, "usage": read | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": start}, {"type": "ping"}]
    for index, (_, opened, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": opened})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    usage = written | {"input_tokens": None}
    events.append({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage})
    return named_events(*events, {"type": "message_stop"})


RESPOND = {"chat": as_chat, "responses": as_responses, "messages": as_messages}
CHECK = {"chat": check_chat, "responses": check_responses, "messages": check_messages}


class Server(Provider):
    """A line of its script is a Turn, a text, a call or Raw."""

    def __init__(self, format):
        super().__init__()
        self.format, self.check, self.respond = format, CHECK[format], self._respond

    def model(self, name=None, **options):
        return super().model(name or MODELS[self.format], **options)

    def _respond(self, line, request):
        if isinstance(line, Raw):
            return line
        if not isinstance(line, Turn):
            line = Turn(line) if isinstance(line, str) else Turn(calls=[line])
        return RESPOND[self.format](line, request)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        assert not self.complaints
