"""A model on loopback that speaks the three wire formats, and does what the last goal tells it.

"<<read 9 80 0>>" means: call `read` nine times, with 80 more characters in its argument, and then
answer, with 0 more characters. A stream carries eight characters in each piece.
"""

import itertools
import json
import re

SCRIPT = re.compile(rb"<<(\w+) (\d+) (\d+) (\d+)>>")
RECEIPT = "rcpt#"  # once in each tool's result, so that the steps so far can be counted
# It serves as a typed answer, as a fact to remember, and as a sub-agent's result.
ANSWER = '{"message": "statement", "facts": [{"key": "k", "text": "' + RECEIPT + '%s"}]}'

numbers = itertools.count()  # of calls, since some clients need each id to be new


def goal(tool="none", times=0, argument=0, answer=0):
    return f"<<{tool} {times} {argument} {answer}>>"


def pieces(text):
    return re.findall(".{1,8}", text)


def chat(tool, text, stream):
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}

    def said(text):
        function = {"name": tool, "arguments": text}
        call = {"index": 0, "id": f"c{next(numbers)}", "type": "function", "function": function}
        return {"role": "assistant"} | ({"tool_calls": [call]} if tool else {"content": text})

    if not stream:
        finish = "tool_calls" if tool else "stop"
        choice = {"index": 0, "message": said(text), "finish_reason": finish}
        head = {"id": "r", "object": "chat.completion", "created": 1, "model": "m"}
        return head | {"choices": [choice], "usage": usage}
    rest = [{"tool_calls": [{"index": 0, "function": {"arguments": p}}]} for p in pieces(text)]
    deltas = [said(""), *rest] if tool else map(said, pieces(text))
    last = {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage}
    return [*({"choices": [{"delta": delta}]} for delta in deltas), last]


def responses(tool, text, stream):
    item = {"type": "message", "content": [{"type": "output_text", "text": text}]}
    if tool:
        item = {"type": "function_call", "call_id": "c", "name": tool, "arguments": text}
    usage = {"input_tokens": 100, "output_tokens": 10}
    whole = {"status": "completed", "output": [item], "usage": usage}
    if not stream:
        return whole
    kind = f"response.{'function_call_arguments' if tool else 'output_text'}.delta"
    deltas = [{"type": kind, "item_id": "i", "output_index": 0, "delta": p} for p in pieces(text)]
    return [*deltas, {"type": "response.completed", "response": whole}]


def messages(tool, text, stream):
    usage = {"input_tokens": 100, "output_tokens": 10}
    block = {"type": "tool_use", "id": "c", "name": tool} if tool else {"type": "text"}
    if not stream:
        block |= {"input": json.loads(text)} if tool else {"text": text}
        return {"type": "message", "content": [block], "stop_reason": "end_turn", "usage": usage}
    kind, field = ("input_json_delta", "partial_json") if tool else ("text_delta", "text")
    deltas = [{"type": kind, field: piece} for piece in pieces(text)]
    return [
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
    ]


def arguments_for(tool, step, size):
    if tool == "run_code":  # the size is then the script's number of calls
        return {"code": f"[await read(task=str(n)) for n in range({size})][0]"}
    arguments = {"task": f"{step}{'x' * size}"}
    return {"name": "read", "arguments": arguments} if tool == "call_tool" else arguments


def reply(body, route):
    start = max(body.rfind(b"<<"), 0)
    script = SCRIPT.match(body, start) or SCRIPT.match(goal().encode())
    times, argument, answer = map(int, script.groups()[1:])
    tool, text = "", ANSWER % ("x" * answer)
    if (step := body.count(RECEIPT.encode(), start)) < times:
        tool = script[1].decode()
        text = json.dumps(arguments_for(tool, step, argument))
    spell = {"completions": chat, "responses": responses, "messages": messages}[route]
    made = spell(tool, text, b'"stream":true' in body)
    if isinstance(made, dict):
        return json.dumps(made), "application/json"
    return "".join(f"data: {json.dumps(event)}\n\n" for event in made), "text/event-stream"


def serve(listener):
    from aiohttp import web  # not in the processes that are timed

    async def answer(request):
        text, kind = reply(await request.read(), request.url.name)
        return web.Response(text=text, content_type=kind)

    app = web.Application(client_max_size=2**30)
    app.router.add_post("/{path:.*}", answer)
    web.run_app(app, sock=listener, print=None)
