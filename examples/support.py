"""A support agent: it looks orders up by itself, and refunds only with a person's approval.

plainloop run examples/support.py "Where is order ORD-9911 and has it been paid?"
plainloop run examples/support.py "Refund order ORD-9911"

The embedded model answers the first from the order, and for the second asks to refund 149.
The orders live in .plainloop/orders.db, under the working directory. Delete it to start afresh.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from plainloop import Agent, ToolError, tool

ORDERS = Path(".plainloop", "orders.db")
SAMPLE = """
CREATE TABLE IF NOT EXISTS orders (order_id PRIMARY KEY, status, location, paid, amount, refunded);
INSERT OR IGNORE INTO orders VALUES
    ('ORD-9911', 'shipped', 'Hangzhou sorting centre', 1, 149, 0),
    ('ORD-9912', 'delivered', 'Shanghai, signed for', 1, 59, 0),
    ('ORD-9913', 'awaiting payment', 'warehouse', 0, 320, 0);
"""


@contextmanager
def orders() -> Iterator[sqlite3.Connection]:
    ORDERS.parent.mkdir(exist_ok=True)
    with closing(sqlite3.connect(ORDERS)) as db, db:
        db.row_factory = sqlite3.Row
        db.executescript(SAMPLE)
        yield db


@tool(read_only=True)
def lookup_order(order_id: str) -> dict:
    """Look up an order's status, location, payment and amount.

    Use it for any question about an order. Fails if the order does not exist.

    Args:
        order_id: The order's ID, in the format ORD-1234.
    """
    with orders() as db:
        order = db.execute("SELECT * FROM orders WHERE order_id = ?", [order_id]).fetchone()
    if order is None:
        raise ToolError(f"There is no order {order_id}.")
    return dict(order) | {"paid": bool(order["paid"])}


@tool(requires_approval=True, once=["order_id"])
def send_refund(order_id: str, amount: int) -> dict:
    """Refund a paid order.

    Use it only when the user asks for a refund, after lookup_order has confirmed the amount.
    Fails if the order is unpaid, or the amount is more than is left to refund.

    Args:
        order_id: The order's ID, in the format ORD-1234.
        amount: The amount to refund, in whole yuan.
    """
    with orders() as db:
        changed = db.execute(
            "UPDATE orders SET refunded = refunded + :amount"
            " WHERE order_id = :id AND paid AND :amount BETWEEN 1 AND amount - refunded",
            {"id": order_id, "amount": amount},
        ).rowcount
    if not changed:
        raise ToolError(f"{order_id} is unknown or unpaid, or {amount} cannot be refunded on it.")
    return {"order_id": order_id, "refunded": amount}


agent = Agent(
    name="support",
    instructions="You are the support agent of an online shop.",
    tools=[lookup_order, send_refund],
    max_steps=6,
)
