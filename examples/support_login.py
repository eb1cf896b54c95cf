"""Support behind your own login. The customer confirms each refund, and staff approve large ones.

    pip install fastapi
    PLAINLOOP_MODEL=local uvicorn support_login:app --app-dir examples

    curl localhost:8000/agent/api/runs -b session=demo-lin \\
         -d '{"goal": "Refund 149 for order ORD-1.", "thread": "help", "wait": true}'
    curl localhost:8000/agent/api/runs/RUN/approve -b session=demo-lin -d '{"call": "CALL"}'

Staff then find the refund at /agent/inbox, with the cookie session=demo-desk.
"""

from fastapi import FastAPI
from starlette.requests import Request

from plainloop import Agent, Approval, Context, ToolError, tool, toolbox
from plainloop.web import App, Caller

STAFF_ABOVE = 100

# These three stand for your own session store and database.
SESSIONS = {
    "demo-lin": Caller("lin"),
    "demo-omar": Caller("omar"),
    "demo-desk": Caller("desk", staff=True),
}
ORDERS = {
    "ORD-1": {"customer": "lin", "item": "kettle", "paid": 149},
    "ORD-2": {"customer": "lin", "item": "mug", "paid": 12},
    "ORD-3": {"customer": "omar", "item": "lamp", "paid": 60},
}
REFUNDS: dict[str, int] = {}


def own_order(order_id: str, context: Context) -> dict:
    """Find an order. The user comes from the login, so the model cannot name another."""
    order = ORDERS.get(order_id)
    if order is None or order["customer"] != context.user:
        raise ToolError(f"You have no order {order_id}.")
    return order


@tool(read_only=True)
def lookup_order(order_id: str, context: Context) -> dict:
    """Get one of the customer's orders. Fails if it is not theirs."""
    return own_order(order_id, context) | {"refunded": REFUNDS.get(order_id, 0)}


def who_must_agree(arguments: dict, context: Context) -> Approval:
    """Refuse a hopeless refund before anyone is asked."""
    order = own_order(arguments["order_id"], context)
    if not 0 < arguments["amount"] <= order["paid"]:
        raise ToolError(f"A refund must be between 1 and the {order['paid']} that was paid.")
    if arguments["amount"] > STAFF_ABOVE:
        return Approval("user", "staff", why=f"A refund over {STAFF_ABOVE} also needs our staff.")
    return Approval("user", why="Please confirm this refund.")


@tool(requires_approval=who_must_agree, once=["order_id"])
def refund(order_id: str, amount: int) -> str:
    """Refund an order, in whole or in part. Look the order up first."""
    REFUNDS[order_id] = REFUNDS.get(order_id, 0) + amount
    return f"Refunded {amount} for {order_id}."


agent = Agent(
    name="support",
    instructions="You help a shop's customers with their orders. Ask if you lack the order's id.",
    tools=[lookup_order, refund, toolbox.ask_user],
)


def login(request: Request) -> Caller | None:
    return SESSIONS.get(request.cookies.get("session", ""))


console = App(agent, login=login, workers=False)
app = FastAPI(lifespan=console.lifespan)
app.mount("/agent", console)
