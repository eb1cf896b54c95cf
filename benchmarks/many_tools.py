"""Runs a model on small tasks with tool search or code mode, and with the tools listed plainly.

    python benchmarks/many_tools.py MODEL [--ways search plain-search code plain-code]
    python benchmarks/many_tools.py scripted

The second form needs no model: it counts the tokens of 30 lookups and 3 refunds, made each way.
The tools, the tasks and their expected results are model-labelled.
"""

import argparse
import logging
import re

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from plainloop import Agent, CodeMode, Model, Tool, ToolError, ToolSearch, tool
from plainloop.testing import ScriptedModel, call

# A name, a description, the one parameter, and the result.
CATALOGUE = [
    ("get_weather", "Get the weather in a city.", "city", "18 C, rain"),
    ("get_air_quality", "Get the air quality index of a city.", "city", "42"),
    ("get_local_time", "Get the current time in a city.", "city", "14:05"),
    ("track_parcel", "Find where a parcel is.", "tracking_number", "in Leipzig"),
    ("get_order", "Get an order's status.", "order_id", "shipped"),
    ("cancel_order", "Cancel an order.", "order_id", "cancelled"),
    ("get_invoice", "Get an invoice's amount.", "invoice_id", "310 euros"),
    ("void_invoice", "Void an invoice.", "invoice_id", "voided"),
    ("get_stock_level", "Count a product's units in the warehouse.", "sku", "57"),
    ("get_share_price", "Get the share price of a company.", "ticker", "88 dollars"),
    ("get_flight_status", "Tell whether a flight is on time.", "flight", "35 minutes late"),
    ("reset_password", "Send a user a link to reset their password.", "username", "sent"),
    ("lock_account", "Lock a user's account.", "username", "locked"),
    ("get_leave_balance", "Count an employee's remaining vacation days.", "employee", "11"),
    ("find_manager", "Find an employee's manager.", "employee", "Noor"),
    ("book_room", "Book a meeting room for the next hour.", "room", "booked"),
    ("restart_server", "Restart a server.", "host", "restarted"),
    ("get_disk_usage", "Tell how full a server's disk is.", "host", "73 percent"),
    ("close_ticket", "Close a support ticket.", "ticket_id", "closed"),
    ("get_ticket", "Read a support ticket.", "ticket_id", "the printer is jammed"),
]
# A goal, and the only call that it needs.
SEARCH_TASKS = [
    ("What is the weather in Oslo?", "get_weather", "Oslo"),
    ("Where is parcel ZX81?", "track_parcel", "ZX81"),
    ("Cancel order A17.", "cancel_order", "A17"),
    ("How many units of product K9 are in the warehouse?", "get_stock_level", "K9"),
    ("Is flight LH400 on time?", "get_flight_status", "LH400"),
    ("The user mira forgot her password. Reset it.", "reset_password", "mira"),
    ("How many vacation days does Jonas have left?", "get_leave_balance", "Jonas"),
    ("How full is the disk of server db2?", "get_disk_usage", "db2"),
    ("Close ticket T55.", "close_ticket", "T55"),
    ("What is the amount of invoice N204?", "get_invoice", "N204"),
]


class Order(TypedDict):
    customer: str
    total: int
    status: str


ORDERS = {
    "A1": Order(customer="Ana", total=40, status="delivered"),
    "A2": Order(customer="Bo", total=125, status="lost"),
    "A3": Order(customer="Ana", total=72, status="delivered"),
    "A4": Order(customer="Cy", total=18, status="lost"),
    "A5": Order(customer="Bo", total=230, status="delivered"),
}
# A goal, a word that the answer must hold, and the orders that must be refunded.
CODE_TASKS = [
    ("What is the total of order A3?", "72", []),
    ("Add up the totals of orders A1 and A5.", "270", []),
    ("What is the sum of the totals of all orders?", "485", []),
    ("How many orders have the status lost?", "2|two", []),
    ("Which order has the highest total?", "A5", []),
    ("How much has the customer Ana spent on all her orders?", "112", []),
    ("Refund order A4.", "", ["A4"]),
    ("Refund every order whose status is lost.", "", ["A2", "A4"]),
    ("Refund order A1, but only if its status is lost.", "", []),
    ("Refund all orders of the customer Bo.", "", ["A2", "A5"]),
]


@tool(read_only=True)
def list_orders() -> list[str]:
    """List the ids of all orders."""
    return list(ORDERS)


@tool(read_only=True)
def get_order(order_id: str) -> Order:
    """Get one order."""
    if order_id not in ORDERS:
        raise ToolError("There is no such order.")
    return ORDERS[order_id]


def refund(order_id: str) -> str:
    """Refund one order."""
    return "refunded"


def as_tool(name, description, parameter, result):
    properties = {parameter: {"type": "string"}}
    schema = {"type": "object", "properties": properties, "required": [parameter]}
    return Tool(name, description, schema, lambda **_: result)


def made_the_call(result, name, value):
    made = [(each.name, *each.arguments.values()) for each in result.actions if each.ok]
    return made == [(name, value)]


def did_the_job(result, word, refunds):
    refunded = [each.arguments["order_id"] for each in result.actions if each.name == "refund"]
    is_said = re.search(rf"\b({word})\b", result.answer or "")
    return bool(result.actions and is_said) and sorted(refunded) == refunds


def run_tasks(model, way, numbers, verbose):
    if way.endswith("search"):
        tools = [as_tool(*row) for row in CATALOGUE]
        tasks, is_right, wrapper = SEARCH_TASKS, made_the_call, ToolSearch
    else:
        tools = [list_orders, get_order, refund]
        tasks, is_right, wrapper = CODE_TASKS, did_the_job, CodeMode
    agent = Agent(
        model,
        tools=tools if way.startswith("plain") else [wrapper(tools)],
        instructions="You work for a shop. Answer in one short sentence.",
        store=":memory:",
        max_steps=8 if way == "plain-code" else 4,
        max_seconds=3600,
    )
    right = requests = read = written = 0
    for goal, *expected in (tasks[number] for number in numbers):
        result = agent.run(goal)
        passed = result.outcome == "done" and is_right(result, *expected)
        right += passed
        requests += result.steps
        read += result.usage.input_tokens
        written += result.usage.output_tokens
        cost = f"{result.steps} {result.usage.input_tokens}+{result.usage.output_tokens}"
        verdict = "right" if passed else "WRONG"
        print(f"  {verdict} {cost}  {goal} -> {str(result)[:100]!r}", flush=True)
        for message in result.messages[1:-1] if verbose else ():
            print("        ", str(message.get("tool_calls") or message["content"])[:700])
    print(f"{way}: {right} of {len(numbers)} right, {requests} requests,", end=" ")
    print(f"{read:,} input and {written:,} output tokens", flush=True)


def count_scripted_tokens():
    @tool(read_only=True)
    def lookup(order_id: str) -> dict:
        """Get one order."""
        return {"id": order_id, "lost": int(order_id) % 10 == 0, "notes": "word " * 400}

    script = """
orders = await asyncio.gather(*[lookup(order_id=str(n)) for n in range(30)])
[await refund(order_id=order["id"]) for order in orders if order["lost"]]
"""
    lookups = [call("lookup", order_id=str(n)) for n in range(30)]
    refunds = [call("refund", order_id=str(n)) for n in (0, 10, 20)]
    ways = {
        "a script": ([CodeMode([lookup, refund])], [call("run_code", code=script)]),
        "all lookups in one reply": ([lookup, refund], [lookups, refunds]),
        "one call a reply": ([lookup, refund], [*lookups, *refunds]),
    }
    for way, (tools, replies) in ways.items():
        model = ScriptedModel([*replies, "Done."])
        result = Agent(model, tools=tools, store=":memory:", max_steps=40).run("Refund the lost.")
        assert len(result.actions) == 33
        # The scripted model's count leaves out the tools' descriptions.
        described = sum(len(repr(request.tools)) * 2 // 7 for request in model.requests)
        print(f"{way}: {result.steps} requests, {result.usage.input_tokens + described:,} tokens")


def main():
    ways = ["search", "plain-search", "code", "plain-code"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help='such as "local:HuggingFaceTB/SmolLM3-3B", or "scripted"')
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways)
    parser.add_argument("--tasks", nargs="+", type=int, choices=range(10), default=range(10))
    parser.add_argument("--verbose", action="store_true", help="show each call and result")
    args = parser.parse_args()
    logging.getLogger("plainloop").setLevel(logging.ERROR)
    if args.model == "scripted":
        count_scripted_tokens()
        return
    model = Model(args.model, max_output=300, context_window=4096, timeout=1800)
    for way in args.ways:
        run_tasks(model, way, args.tasks, args.verbose)


if __name__ == "__main__":
    main()
