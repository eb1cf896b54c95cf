"""A whole agent by hand, on one HTTP client. It imports nothing from plainloop.

    export BASE_URL=https://api.deepseek.com MODEL=deepseek-flash API_KEY=...
    python examples/from_scratch.py "Refund order ORD-9911"

It needs a Chat Completions server with function calling, so the embedded model cannot run it.
docs/tutorial.md reads it part by part, and then shows what breaks it.
"""

import inspect
import json
import math
import os
import sys
import urllib.request
import zlib

BASE_URL = os.environ.get("BASE_URL", "http://localhost:11434/v1")
MODEL = os.environ.get("MODEL", "qwen3")
CENTS_PER_TOKEN = {"prompt_tokens": 0.28 / 1e4, "completion_tokens": 0.42 / 1e4}

INSTRUCTIONS = """You are the support agent of an online shop.
Use the tools to get facts, then answer briefly.
Never invent a tool result. Report errors honestly. Do not repeat a call."""


# 1. Tools. The model sees only their names, descriptions and parameters.

TOOLS = {}
JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


def tool(needs_approval=False):
    def register(fn):
        parameters = inspect.signature(fn).parameters
        properties = {name: {"type": JSON_TYPES[p.annotation]} for name, p in parameters.items()}
        schema = {"type": "object", "properties": properties, "required": list(parameters)}
        spec = {"name": fn.__name__, "description": fn.__doc__, "parameters": schema}
        TOOLS[fn.__name__] = {"fn": fn, "spec": spec, "needs_approval": needs_approval}
        return fn

    return register


ORDERS = {"ORD-9911": {"status": "shipped", "paid": True, "amount": 149, "refunded": 0}}


@tool()
def lookup_order(order_id: str):
    """Look up an order by its ID, such as ORD-1234. Fails if it does not exist."""
    return ORDERS[order_id]


@tool(needs_approval=True)
def send_refund(order_id: str, amount: int):
    """Refund a paid order. Call lookup_order first to confirm the amount."""
    ORDERS[order_id]["refunded"] += amount
    return {"refunded": amount}


# 2. Memory. A text becomes a vector, and recall finds the nearest ones.

FACTS = []


def embed(text):
    """Counts of character pairs: crude, but it needs no model and works for Chinese too."""
    vector = [0.0] * 1024
    for start in range(len(text) - 1):
        vector[zlib.crc32(text[start : start + 2].lower().encode()) % len(vector)] += 1
    length = math.hypot(*vector) or 1
    return [x / length for x in vector]


@tool()
def remember(fact: str):
    """Keep a lasting fact about the user, in one short sentence."""
    FACTS.append((fact, embed(fact)))
    return "Remembered."


def recall(query, top_k=3):
    wanted = embed(query)
    scored = [(sum(a * b for a, b in zip(wanted, v, strict=True)), fact) for fact, v in FACTS]
    return [fact for score, fact in sorted(scored, reverse=True)[:top_k] if score > 0.2]


# 3. The model. It keeps nothing between requests, so each one holds the whole conversation.


def ask_model(messages):
    tools = [{"type": "function", "function": each["spec"]} for each in TOOLS.values()]
    body = json.dumps({"model": MODEL, "messages": messages, "tools": tools, "max_tokens": 1000})
    key = os.environ.get("API_KEY", "none")
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    request = urllib.request.Request(f"{BASE_URL}/chat/completions", body.encode(), headers)
    with urllib.request.urlopen(request, timeout=120) as response:
        reply = json.load(response)
    cents = sum(reply["usage"][kind] * price for kind, price in CENTS_PER_TOKEN.items())
    return reply["choices"][0]["message"], cents


# 4. Running a call. A failure is a result too, so that the model can correct itself.


def run_call(name, arguments):
    if name not in TOOLS:
        return f"There is no tool {name}. Use one of: {', '.join(TOOLS)}."
    try:
        arguments = json.loads(arguments)
        if TOOLS[name]["needs_approval"] and input(f"Run {name}({arguments})? [y/N] ") != "y":
            return "A person denied this call."
        return json.dumps(TOOLS[name]["fn"](**arguments), ensure_ascii=False)
    except Exception as error:
        return f"The call failed: {error!r}"


# 5. The loop: think, act, observe, until there is an answer or the budget is gone.


def run(goal, max_steps=6, max_cents=10):
    known = "".join(f"Known about the user: {fact}\n" for fact in recall(goal))
    messages = [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": known + goal},
    ]
    spent, tried = 0, []
    for _ in range(max_steps):
        if spent >= max_cents:
            return escalate(f"it spent {spent:.2f} cents", goal, tried)
        message, cents = ask_model(messages)
        spent += cents
        messages.append(message)
        if not message.get("tool_calls"):
            return message["content"]
        for call in message["tool_calls"]:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            result = run_call(name, arguments)
            tried.append(f"{name}({arguments}) -> {result}")
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return escalate(f"it used all {max_steps} steps", goal, tried)


def escalate(why, goal, tried):
    return "\n".join([f"A person must take over: {why}.", f"Goal: {goal}", "Tried:", *tried])


if __name__ == "__main__":
    for goal in sys.argv[1:] or ["Where is order ORD-9911?"]:
        print(run(goal))
