"""The harness of benchmarks/tau2.py, on a shop with one customer."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "tau2.py"
CARD = {"source": "gift_card", "id": "card", "balance": 0}
PAID = {"transaction_type": "payment", "amount": 5, "payment_method_id": "card"}
DATABASE = {
    "users": {"li": {"user_id": "li", "payment_methods": {"card": CARD}}},
    "orders": {"#1": {"user_id": "li", "status": "pending", "payment_history": [PAID]}},
    "products": {},
}
ACTIONS = [
    {"name": "get_order_details", "arguments": {"order_id": "#1"}},
    {"name": "cancel_pending_order", "arguments": {"order_id": "#1", "reason": "no longer needed"}},
]
TASK = {
    "id": "0",
    "user_scenario": {"instructions": {"reason_for_call": "You want to cancel order #1."}},
    "evaluation_criteria": {"actions": ACTIONS},
}


@pytest.mark.parametrize(
    ("how", "score", "shown"),
    [("faithful", 1, "pass  task 0"), ("drop", 0, "li differs"), ("alter", 0, "in cancel_reason")],
)
def test_a_task_passes_only_with_the_listed_writes(how, score, shown):
    Path("policy.md").write_text("Help the customer.")
    Path("db.json").write_text(json.dumps(DATABASE))
    Path("tasks.jsonl").write_text(json.dumps(TASK))
    command = [sys.executable, SCRIPT, ".", "--scripted", how, "--repeat", "2"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert shown in printed and f"pass^2 = {score:.3f} on 1 tasks" in printed
