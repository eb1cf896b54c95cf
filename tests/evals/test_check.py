import json
from pathlib import Path
from typing import Annotated

import pytest

from plainloop import Agent, Call, Flow, Memory, Model, Node, Stop, Tool, ToolSearch, tool
from plainloop.cli import main
from plainloop.evals import check

SUPPORT = Path(__file__).parents[2] / "examples" / "support.py"
CASES = [{"goal": "Hi"}]
FULL = " Use it when the user asks. Fails if there is none."


def made(name="get_order", description="Look up an order." + FULL, marks=None, **properties):
    def never(**arguments):
        pytest.exit("A tool ran in a check.")

    schema = {"type": "object", "properties": properties}
    return tool(Tool(name, description, schema, never), **{"read_only": True} | (marks or {}))


def failing(agent, cases=CASES):
    return {each.name: " ".join(each.fixes) for each in check(agent, cases) if not each.passed}


def fix_for(*tools, **options):
    """The fix of the one line that fails, if one does."""
    found = failing(Agent(tools=tools, **{"max_steps": 3} | options))
    assert len(found) <= 1
    return "".join(found.values())


def test_the_support_example_passes_and_leaves_no_trace(capsys):
    assert main(["check", str(SUPPORT)]) == 0
    assert "Next: Resume it with max_steps=" in capsys.readouterr().out
    assert not list(Path().iterdir())


def test_a_careless_app_fails(capsys):
    Path("bad.py").write_text(
        "from plainloop import Agent\n"
        "def delete_user(name): open('ran', 'w')\n"
        "agent = Agent(tools=[delete_user], store=':memory:')"
    )
    assert main(["check", "bad.py:agent", "--json"]) == 1
    failed = [each["name"] for each in json.loads(capsys.readouterr().out) if not each["passed"]]
    words = ["descriptions", "parameters", "malformed", "writes", "eval cases", "on disk"]
    assert all(word in name for word, name in zip(words, failed, strict=True))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("description", "lacks"),
    [
        ("Look up an order. Call it before a refund. Returns null for an unknown ID.", ""),
        ("查询订单状态。用户询问订单时使用。订单不存在时返回错误。", ""),
        ("查询订单，用于回答物流问题，订单不存在则报错", ""),
        ("Look up an order. Fails when it does not exist.", "when to use it"),
        ("查询订单的发货时间。订单不存在时报错。", "when to use it"),
        ("Look up an order. Use it for any question about one.", "how it fails"),
        ("查询订单状态。退款之前先查一次。", "how it fails"),
        ("", "what it does and when to use it and how it fails"),
    ],
)
def test_descriptions(description, lacks):
    expected = lacks and f"In the description of get_order, say {lacks}."
    assert fix_for(made(description=description)) == expected


@pytest.mark.parametrize(
    ("name", "kind", "description", "wanted"),
    [
        ("city", "string", "", "Describe city"),
        ("start_date", "string", "The first day.", "a format"),
        ("day", "string", "出发日期", "a format"),
        ("day", "string", "The day of the trip.", "a format"),
        ("start_date", "string", "The first day, as YYYY-MM-DD.", ""),
        ("日期", "string", "例如 2027-01-02", ""),
        ("time_zone", "string", "An IANA name.", ""),
        ("update", "string", "What to say.", ""),
        ("amount", "integer", "How much to refund.", "a unit"),
        ("金额", "number", "退款的金额", "a unit"),
        ("amount", "number", "退款金额，可以是部分金额", "a unit"),
        ("amount", "integer", "金额（元）", ""),
        ("amount", "integer", "金额，以分计", ""),
        ("amount_cents", "integer", "How much.", ""),
        ("page_size", "integer", "The number of results.", ""),
    ],
)
def test_parameters(name, kind, description, wanted):
    schema = {"anyOf": [{"type": kind}, {"type": "null"}], "description": description}
    fix = fix_for(made(get := "get_order", **{name: schema}))
    assert (wanted in fix and get in fix) if wanted else not fix


WRITE = {"read_only": False}


@pytest.mark.parametrize(
    ("name", "opening", "marks", "wanted"),
    [
        ("cancel_order", "Cancel an order.", WRITE, "requires_approval=True"),
        ("tuikuan", "给订单退款。", WRITE, "requires_approval=True"),
        ("send_email", "Send emails.", WRITE | {"requires_approval": lambda a, c: True}, ""),
        ("add_memo", "Add a line to the user's memo.", WRITE, ""),
        ("save_note", "Save a note and send it to the customer.", WRITE, "requires_approval=True"),
        ("deleteUser", "Deletes a user.", {}, "take read_only=True off"),
        ("删除订单", "删除一个订单。", {}, "take read_only=True off"),
        ("refund_policy", "Get the refund policy.", {}, ""),
        ("get_refund", "Get a refund's status.", WRITE, ""),
        ("web_search", "Search.", {}, "untrusted=True"),
        ("read_email", "Read one message.", {}, "untrusted=True"),
        ("duqu", "读取网页的正文。", {}, "untrusted=True"),
        ("web_search", "Search.", {"untrusted": True}, ""),
        ("fetch_customer", "Fetch a customer by email address.", {}, ""),
    ],
)
def test_marks(name, opening, marks, wanted):
    fix = fix_for(made(name, opening + FULL, marks))
    assert wanted in fix if wanted else not fix


@pytest.mark.parametrize(
    ("name", "opening", "once", "is_asked"),
    [
        ("send_refund", "Refund an order.", True, True),
        ("payInvoice", "Settle an invoice.", True, True),
        ("create_payment", "Start it.", True, True),
        ("transfer", "Move it between accounts.", True, True),
        ("chuli", "退款给客户。", True, True),
        ("send_refund", "Refund an order.", ["order_id"], False),
        ("send_refund", "Refund an order.", False, False),
        ("update_refund_reason", "Update why it was refunded.", True, False),
        ("send_invoice", "Send an invoice.", True, False),
    ],
)
def test_a_tool_that_moves_money_is_asked_for_once(name, opening, once, is_asked):
    marks = WRITE | {"requires_approval": True, "once": once}
    amount = {"type": "integer", "description": "In cents."}
    order = {"type": "string", "description": "The order."}
    fix = fix_for(made(name, opening + FULL, marks, amount=amount, order_id=order))
    assert f'Mark {name} once=["order_id"]' in fix if is_asked else not fix


def test_many_schemas_are_sent_to_tool_search():
    tools = [made(f"get_{n}", "Look up an order. " * 40 + FULL) for n in range(50)]
    assert "ToolSearch([...])" in fix_for(*tools)
    assert not fix_for(*tools[:5])
    assert not fix_for(ToolSearch(tools))


def test_members_are_probed_and_a_directors_gate_reaches_them():
    clerk = Agent(name="clerk", description="Refunds.", tools=[made("cancel_order", marks=WRITE)])
    assert "Mark cancel_order" in fix_for(clerk)
    assert not fix_for(clerk, approve_writes=True)
    assert "description=" in fix_for(Agent(name="mute"))


def test_a_flow_needs_descriptions_only_where_a_model_reads_them():
    @tool(read_only=True)
    def find(city: Annotated[str, "A city."]) -> str:
        """Find a hotel."""

    flow = Flow(Node("words", lambda goal: goal, read_only=True, then="find"), Node("find", find))
    assert list(failing(flow).values()) == [
        "In the description of find, say when to use it and how it fails."
    ]


def test_a_guard_that_breaks_on_a_bad_call_is_found():
    def careless(event, context):
        if isinstance(event, Call):
            event.arguments["order_id"]

    def strict(event, context):
        if isinstance(event, Call):
            raise Stop("Not that.")

    found = failing(Agent(tools=[made()], guard=careless))
    assert list(found) == ["malformed arguments are survived", "an unknown tool name is survived"]
    assert not fix_for(made(), guard=strict)


def test_ceilings(provider):
    assert not fix_for(model=provider.model())
    assert not fix_for(model="deepseek:deepseek-flash")  # with no key
    assert not fix_for(model="local:none.gguf")
    assert "price=" in fix_for(model=provider.model(fallback=Model("x", base_url=provider.url)))
    assert "pays for no request" in fix_for(model=provider.model(), max_cost_cents=0.001)
    assert "Set max_steps" in fix_for(max_steps=10**6)
    assert not provider.requests


def test_memory():
    memory = Memory("facts.db")
    memory.remember("The user likes tea.", user="li")
    cases = [*CASES, {"facts": ["a"], "query": "a", "expected": ["a"]}]
    assert list(failing(Agent(memory=memory))) == ["memory has recall cases"]
    assert not failing(Agent(memory=memory), cases)

    memory = Memory("facts.db", max_tokens=10**6)
    [log] = memory.remember("用户：你好\n助手：您好", user="li")
    found = failing(Agent(memory=memory), cases)
    assert "max_tokens" in found["memory is capped"]
    assert log.id in found["memory holds facts rather than logs"]


def test_broken_cases_do_not_count():
    assert "field gaol" in failing(Agent(), [{"gaol": "Hi"}])["there are eval cases"]
