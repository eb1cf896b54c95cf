"""The shop of the tau2 retail tasks: tools written from its policy, on a database in `deps`."""

from typing import Any, Literal

from plainloop import Context, ToolError, tool, toolbox

Record = dict[str, Any]


def _find(context: Context, table: str, key: str) -> Record:
    if key not in context.deps[table]:
        raise ToolError(f"{key} is not among the {table}.")
    return context.deps[table][key]


def _order(context: Context, order_id: str, *statuses: str) -> Record:
    order = _find(context, "orders", order_id)
    if order["status"] not in statuses:
        raise ToolError(f"The order is {order['status']}, not {statuses[0]}.")
    return order


def _method(context: Context, order: Record, method_id: str) -> Record:
    methods = context.deps["users"][order["user_id"]]["payment_methods"]
    if method_id not in methods:
        raise ToolError(f"The user has no payment method {method_id}.")
    return methods[method_id]


def _check_balance(method: Record, amount: float) -> None:
    if method["source"] == "gift_card" and method["balance"] < amount:
        raise ToolError(f"The gift card does not cover {amount:.2f}.")


def _book(order: Record, method: Record, amount: float) -> None:
    """Take a payment, or give a refund if the amount is not above zero."""
    kind = "payment" if amount > 0 else "refund"
    entry = {"transaction_type": kind, "amount": abs(amount), "payment_method_id": method["id"]}
    order["payment_history"].append(entry)
    if method["source"] == "gift_card":
        method["balance"] = round(method["balance"] - amount, 2)


def _items(order: Record, item_ids: list[str]) -> list[Record]:
    """Find an item of the order for each id. An id may come twice, if the item does."""
    if not item_ids:
        raise ToolError("Name at least one item.")
    left, found = list(order["items"]), []
    for item_id in item_ids:
        ids = [item["item_id"] for item in left]
        if item_id not in ids:
            raise ToolError(f"The order has no item {item_id}, or not so many.")
        found.append(left.pop(ids.index(item_id)))
    return found


def _swaps(
    context: Context, order: Record, item_ids: list[str], new_item_ids: list[str]
) -> tuple[list[tuple[Record, Record]], float]:
    """Pair each item with its new variant, and work out the difference in price."""
    if len(item_ids) != len(new_item_ids):
        raise ToolError("Give one new item for each old one.")
    pairs = []
    for item, new_id in zip(_items(order, item_ids), new_item_ids, strict=True):
        variant = context.deps["products"][item["product_id"]]["variants"].get(new_id)
        if not (variant and variant["available"]):
            raise ToolError(f"{new_id} is no available variant of {item['name']}.")
        pairs.append((item, variant))
    return pairs, round(sum(new["price"] - old["price"] for old, new in pairs), 2)


@tool(read_only=True)
def find_user_id_by_email(context: Context, email: str) -> str:
    """Find a user's id by their email address. It fails if nobody has it."""
    for user in context.deps["users"].values():
        if user["email"].lower() == email.lower():
            return user["user_id"]
    raise ToolError("No user has that email address.")


@tool(read_only=True)
def find_user_id_by_name_zip(context: Context, first_name: str, last_name: str, zip: str) -> str:
    """Find a user's id by their name and zip code. It fails if nobody has them."""
    wanted = first_name.lower(), last_name.lower(), zip
    for user in context.deps["users"].values():
        first, last = user["name"]["first_name"], user["name"]["last_name"]
        if (first.lower(), last.lower(), user["address"]["zip"]) == wanted:
            return user["user_id"]
    raise ToolError("No user has that name and zip code.")


@tool(read_only=True)
def get_user_details(context: Context, user_id: str) -> Record:
    """Get a user's address, payment methods and order ids."""
    return _find(context, "users", user_id)


@tool(read_only=True)
def get_order_details(context: Context, order_id: str) -> Record:
    """Get an order's status, items and payments. Its id starts with #, as in #W0000000."""
    return _find(context, "orders", order_id)


@tool(read_only=True)
def get_product_details(context: Context, product_id: str) -> Record:
    """Get all the variants of a product. A product's id is not an item's."""
    return _find(context, "products", product_id)


@tool(read_only=True)
def get_item_details(context: Context, item_id: str) -> Record:
    """Get the options, price and availability of one variant."""
    for product in context.deps["products"].values():
        if item_id in product["variants"]:
            return product["variants"][item_id]
    raise ToolError(f"There is no item {item_id}.")


@tool(read_only=True)
def list_all_product_types(context: Context) -> dict[str, str]:
    """List the id of each product, by its name."""
    return {each["name"]: each["product_id"] for each in context.deps["products"].values()}


@tool(read_only=True)
def transfer_to_human_agents(summary: str) -> str:
    """Pass the user on to a person, with a summary, if no other tool can serve the request."""
    return "The user has been transferred."


@tool
def cancel_pending_order(
    context: Context, order_id: str, reason: Literal["no longer needed", "ordered by mistake"]
) -> Record:
    """Cancel a pending order and refund what was paid, once the user has confirmed it."""
    order = _order(context, order_id, "pending")
    for entry in list(order["payment_history"]):
        amount = entry["amount"] if entry["transaction_type"] == "payment" else -entry["amount"]
        _book(order, _method(context, order, entry["payment_method_id"]), -amount)
    order.update(status="cancelled", cancel_reason=reason)
    return order


@tool
def modify_pending_order_address(
    context: Context,
    order_id: str,
    address1: str,
    address2: str,
    city: str,
    state: str,
    country: str,
    zip: str,
) -> Record:
    """Change where a pending order is sent. Write the state as "TX", and the country as "USA"."""
    order = _order(context, order_id, "pending", "pending (items modified)")
    order["address"].update(
        address1=address1, address2=address2, city=city, state=state, country=country, zip=zip
    )
    return order


@tool
def modify_user_address(
    context: Context,
    user_id: str,
    address1: str,
    address2: str,
    city: str,
    state: str,
    country: str,
    zip: str,
) -> Record:
    """Change a user's default address. Write the state as "TX", and the country as "USA"."""
    user = _find(context, "users", user_id)
    user["address"].update(
        address1=address1, address2=address2, city=city, state=state, country=country, zip=zip
    )
    return user


@tool
def modify_pending_order_payment(context: Context, order_id: str, payment_method_id: str) -> Record:
    """Pay a pending order with another of the user's methods, and refund the first."""
    order = _order(context, order_id, "pending")
    paid, *later = order["payment_history"]
    if later or paid["payment_method_id"] == payment_method_id:
        raise ToolError("The payment can be changed only once, and only to another method.")
    method = _method(context, order, payment_method_id)
    _check_balance(method, paid["amount"])
    _book(order, method, paid["amount"])
    _book(order, _method(context, order, paid["payment_method_id"]), -paid["amount"])
    return order


@tool
def modify_pending_order_items(
    context: Context,
    order_id: str,
    item_ids: list[str],
    new_item_ids: list[str],
    payment_method_id: str,
) -> Record:
    """Change items of a pending order to other variants, in matching order. It works only once."""
    order = _order(context, order_id, "pending")
    pairs, difference = _swaps(context, order, item_ids, new_item_ids)
    if any(item["item_id"] == variant["item_id"] for item, variant in pairs):
        raise ToolError("Each new item must differ from the old one.")
    method = _method(context, order, payment_method_id)
    _check_balance(method, difference)
    _book(order, method, difference)
    for item, variant in pairs:
        item.update(item_id=variant["item_id"], price=variant["price"], options=variant["options"])
    order["status"] = "pending (items modified)"
    return order


@tool
def return_delivered_order_items(
    context: Context, order_id: str, item_ids: list[str], payment_method_id: str
) -> Record:
    """Request a return from a delivered order, refunded to its payment method or a gift card."""
    order = _order(context, order_id, "delivered")
    _items(order, item_ids)
    is_original = payment_method_id == order["payment_history"][0]["payment_method_id"]
    if not (is_original or _method(context, order, payment_method_id)["source"] == "gift_card"):
        raise ToolError("A refund goes to the original payment method, or to a gift card.")
    order["status"] = "return requested"
    order["return"] = {"items": sorted(item_ids), "payment_method_id": payment_method_id}
    return order


@tool
def exchange_delivered_order_items(
    context: Context,
    order_id: str,
    item_ids: list[str],
    new_item_ids: list[str],
    payment_method_id: str,
) -> Record:
    """Request other variants for items of a delivered order, in matching order. It works once."""
    order = _order(context, order_id, "delivered")
    _, difference = _swaps(context, order, item_ids, new_item_ids)
    _check_balance(_method(context, order, payment_method_id), difference)
    order["status"] = "exchange requested"
    order["exchange"] = {
        "items": sorted(item_ids),
        "new_items": sorted(new_item_ids),
        "payment_method_id": payment_method_id,
        "price_difference": difference,
    }
    return order


READS = [
    find_user_id_by_email,
    find_user_id_by_name_zip,
    get_user_details,
    get_order_details,
    get_product_details,
    get_item_details,
    list_all_product_types,
    transfer_to_human_agents,
    toolbox.calculate,
]
WRITES = [
    cancel_pending_order,
    modify_pending_order_address,
    modify_user_address,
    modify_pending_order_payment,
    modify_pending_order_items,
    return_delivered_order_items,
    exchange_delivered_order_items,
]
