"""A customer-service flow. The model picks among fixed paths, and a refund waits for approval.

    plainloop run examples/customer_service.py "Please refund order ORD-9911, it arrived broken"

The embedded model fills in the order and the amount, but can take the wrong path: it has asked to
refund an order that was only asked about, which is what the approval is for.
"""

from support import lookup_order, send_refund

from plainloop import Agent, Flow, Node


def logistics(order: dict) -> str:
    """Say where the order is. Use it once the order is known. Fails if it has no location."""
    return f"{order['order_id']} is {order['status']}: {order['location']}."


def refundable(order: dict) -> int:
    """Work out what can be refunded, in yuan. Use it before a refund. Fails on a partial order."""
    return order["amount"] - order["refunded"] if order["paid"] else 0


writer = Agent(instructions="Answer the customer in a sentence or two, from the results above.")

flow = Flow(
    Node("intent", choose={"order": "The message names an order.", "reply": "It is small talk."}),
    Node(
        "order",
        lookup_order,
        choose={
            "logistics": "The customer asks where the order is, or about its state.",
            "after_sales": "The customer asks for a refund.",
        },
        on_failure="reply",
    ),
    Node("logistics", logistics, then="reply", read_only=True),
    Node("after_sales", refundable, choose={"refund": bool}, then="reply", read_only=True),
    Node("refund", send_refund, then="reply", on_failure="reply"),
    Node("reply", writer),
    name="customer_service",
    max_steps=10,
)

if __name__ == "__main__":
    print(flow.mermaid())
