from __future__ import annotations

import asyncio
import enum
import functools
import threading
import urllib.error
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal, Optional, TypedDict

import pytest
from provider import call
from pydantic import BaseModel, Field

from plainloop import Agent, Call, Context, Model, SetupError, Tool, Transient, tool
from plainloop.events import CallFinished
from plainloop.testing import ScriptedModel
from plainloop.testing import call as ask


def use(fn, /, **arguments):
    """What the model is told after calling the tool."""
    made = tool(fn)
    model = ScriptedModel([ask(made.name, **arguments), "Done."])
    assert Agent(model, tools=[made], store=":memory:").run("Go").outcome == "done"
    return model.requests[1].messages[-1].text


@dataclass
class Address:
    city: str
    title: str = ""


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Courier:
    def ship(
        self,
        to: Address,
        size: Size,
        mode: Literal["air", "sea"],
        note: Optional[str] = None,  # noqa: UP045
    ) -> Undefined:  # noqa: F821
        """Ship a parcel.

        Args:
            to: Where it goes,
                in full.
            size: How large.

        Fails if the city is unknown.
        """
        return f"{to!r} {size} {mode} {note}"


def test_a_bound_method_with_postponed_annotations():
    made = tool(Courier().ship)
    properties = made.schema["properties"]
    assert made.description == "Ship a parcel.\n\nFails if the city is unknown."
    assert made.schema["required"] == ["to", "size", "mode"]
    assert properties["to"]["description"] == "Where it goes, in full."
    assert list(properties["to"]["properties"]) == ["city", "title"]
    assert (properties["size"]["enum"], properties["mode"]["enum"]) == (["s", "l"], ["air", "sea"])
    told = use(made, to={"city": "Oslo"}, size="l", mode="air")
    assert told == "Address(city='Oslo', title='') Size.LARGE air None"


@pytest.mark.parametrize(
    "docstring",
    [
        "Find.\n\nArgs:\n    city (str): The city.",
        "Find.\n\n:param city: The city.",
        "Find.\n\nParameters\n----------\ncity : str\n    The city.",
        "Find.\n\n参数：\n    city：The city.",
    ],
)
def test_docstring_styles(docstring):
    def find(city: str): ...

    find.__doc__ = docstring
    assert tool(find).description == "Find."
    assert tool(find).schema["properties"]["city"]["description"] == "The city."


def test_parameters_may_be_named_like_schema_keywords_or_internals():
    def post(title: str, type: str = "note", model_config: int = 0, _id: int = 0, fn: int = 0):
        return f"{title} {type} {fn}"

    assert list(tool(post).schema["properties"]) == ["title", "type", "model_config", "_id", "fn"]
    assert use(post, title="Hi", fn=2) == "Hi note 2"


class Folder(BaseModel):
    name: str
    inside: list[Folder] = []


class Filter(TypedDict):
    word: str


def test_pydantic_types_and_constraints():
    def save(
        folder: Folder,
        day: date,
        only: Filter,
        copies: Annotated[int, Field(gt=0, description="How many.")],
        keep: int = Field(7, le=30),
    ):
        return f"{folder.inside[0].name} {day.year} {only} {copies} {keep}"

    good = {"folder": {"name": "a", "inside": [{"name": "b"}]}, "day": "2027-01-02"}
    good |= {"only": {"word": "w"}, "copies": 1}
    assert use(save, **good) == "b 2027 {'word': 'w'} 1 7"
    assert "copies: Input should be greater than 0" in use(save, **good | {"copies": 0})
    assert "keep: Input should be less" in use(save, **good, keep=31)
    assert tool(save).schema["properties"]["copies"]["description"] == "How many."
    assert "Folder" in tool(save).schema["$defs"]


def test_what_a_partial_binds_is_hidden_and_fixed():
    def pay(account: str, amount: int, /, *, key: str):
        """Pay."""
        return f"{account} {amount} {key}"

    bound = functools.partial(pay, "main", key="s3cret")
    assert (tool(bound).name, tool(bound).description) == ("pay", "Pay.")
    assert "s3cret" not in str(tool(bound).schema)
    assert use(bound, amount=5) == "main 5 s3cret"
    assert "key: no such parameter" in use(bound, amount=5, key="other")


def test_callable_objects_and_decorated_async_functions():
    class Doubler:
        """Double it."""

        async def __call__(self, n: int):
            return n * 2

    async def triple(n: int):
        return n * 3

    assert tool(Doubler()).description == "Double it."
    assert use(Doubler(), n=2) == "4"
    assert use(functools.wraps(triple)(lambda n: triple(n)), n=2) == "6"


@pytest.mark.parametrize("amount", ["nan", "inf", True, None, [1], "1,5"])
def test_nothing_is_guessed_about_a_number(amount):
    def pay(amount: float):
        return "paid"

    assert "Invalid arguments for pay: amount" in use(pay, amount=amount)
    assert use(pay, amount="1.5") == "paid"


def test_a_hand_written_schema_under_any_name(provider):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    names = ["math.square", "math_square", "平方", "立方", "x" * 100]
    tools = [Tool(name, "Square.", schema, lambda n: n * n) for name in names]
    tools[0] = tool(requires_approval=True)(tools[0])

    def call_all(request):
        return [call(spec["function"]["name"], n=3) for spec in request["tools"][:5]]

    provider.say(call_all, call("math_square", n="x"), "Done.")
    agent = Agent(provider.model(), tools=tools)
    result = agent.run("Go")
    assert result.pending[0].name == "math.square"
    result = agent.resume(result.id, approve=result.pending)
    assert [(action.name, action.result) for action in result.actions] == [(n, 9) for n in names]
    assert "n: 'x' is not of type 'integer'" in provider.results()[-1]


def test_bad_definitions_are_refused():
    def needs_a_lock(lock: threading.Event): ...

    def yields():
        yield 1

    for make, cause in [
        (lambda: [needs_a_lock], "'lock' of needs_a_lock"),
        (lambda: [yields], "yields"),
        (lambda: [Tool("t", "", {"properties": {"a": {"type": "text"}}}, print)], "not valid"),
        (lambda: [Tool("t", "", {"$ref": "http://127.0.0.1:9/s"}, print)], "not valid"),
        (lambda: [tool(readonly=True)(print)], "read_only"),
        (lambda: [tool(requires_approval=lambda amount: True)(print)], r"\(arguments, context\)"),
    ]:
        with pytest.raises(SetupError, match=cause):
            Agent(tools=make())


def test_reads_run_side_by_side_and_the_rest_in_order(provider):
    both, log = threading.Barrier(2, timeout=10), []

    @tool(read_only=True)
    def read(n: int):
        both.wait()
        log.append("read")
        return n

    async def write(n: int):
        await asyncio.sleep(0.02 / n)
        log.append(n)

    reads = [call("read", n=1), call("read", n=2)]
    provider.say([*reads, call("write", n=1), call("write", n=2), *reads], "Done.")
    Agent(provider.model(), tools=[read, write]).run("Go")
    assert log == ["read", "read", 1, 2, "read", "read"]
    assert provider.results() == ["1", "2", "null", "null", "1", "2"]


def test_parallel_false_allows_one_call_a_turn(shop, provider):
    provider.say([call("lookup", order_id="A"), call("refund", order_id="A", amount=1)], "OK.")
    shop.agent(parallel=False).run("Go")
    assert provider.requests[0]["parallel_tool_calls"] is False
    assert (shop.lookups, shop.refunds) == (["A"], [])
    assert "one call a turn" in provider.results()[1]


def test_transient_is_retried_by_the_runtime_with_one_key():
    keys = []

    def pay(n: int, context: Context):
        keys.append(context.idempotency_key)
        if len(keys) < 3:
            raise Transient("busy")

    result = Agent(ScriptedModel([[ask("pay", n=1), ask("pay", n=2)], "OK"]), tools=[pay]).run("Go")
    assert (result.steps, [action.ok for action in result.actions]) == (2, [True, True])
    assert keys[0] == keys[1] == keys[2] != keys[3]


@pytest.mark.parametrize(
    ("marks", "attempts"), [({"read_only": True}, 2), ({"repeatable": True}, 2), ({}, 1)]
)
def test_a_503_is_retried_only_where_that_is_safe(marks, attempts):
    tried = []

    def fetch():
        tried.append(1)
        raise urllib.error.HTTPError("url", 503, "busy", {}, None)

    assert "503" in use(tool(fetch, retries=1, **marks))
    assert len(tried) == attempts


@pytest.mark.parametrize("error", [SystemExit(1), StopIteration(), asyncio.CancelledError()])
def test_no_exception_from_a_tool_ends_the_run(error):
    def broken():
        raise error

    assert use(broken).startswith("broken failed with")


def test_the_traceback_goes_to_the_journal_and_no_key_goes_anywhere(provider):
    def broken():
        raise ValueError("bad key sk-0123456789 " + "x" * 9999)

    provider.say(call("broken"), "Sorry.")
    agent = Agent(provider.model(api_key="sk-0123456789"), tools=[broken])
    events = agent.events(agent.run("Go").id)
    [finished] = [event for event in events if isinstance(event, CallFinished)]
    assert "Traceback" in finished.traceback
    assert "Traceback" not in provider.results()[0]
    assert len(provider.results()[0]) < 1500
    assert "sk-0123456789" not in str(events)


def test_a_repeatable_tool_runs_again_after_a_timeout_and_a_write_does_not():
    keys = []

    async def pay(context: Context):
        keys.append(context.idempotency_key)
        await asyncio.sleep(60 if len(keys) % 2 else 0)
        return "paid"

    assert use(tool(pay, repeatable=True, timeout=0.05)) == "paid"
    assert keys[0] == keys[1]

    result = Agent(ScriptedModel([ask("pay")]), tools=[tool(pay, timeout=0.05)]).run("Go")
    assert ([pending.kind for pending in result.pending], len(keys)) == (["in_doubt"], 3)


def test_a_write_whose_own_request_timed_out_is_not_repeated_unasked():
    def pay():
        raise TimeoutError("no reply from the bank")

    result = Agent(ScriptedModel([ask("pay"), ask("pay")]), tools=[pay]).run("Go")
    assert (result.outcome, len(result.actions)) == ("pending", 1)
    assert "Outcome unknown" in result.summary


def test_a_digest_is_what_the_model_sees_and_the_journal_keeps_all():
    rows = tool(name="rows", digest=lambda rows: f"{len(rows)} rows")(lambda: list(range(500)))
    model = ScriptedModel([ask("rows"), "OK"])
    assert Agent(model, tools=[rows]).run("Go").actions[0].result == list(range(500))
    assert model.requests[1].messages[-1].text == "500 rows"
    assert "succeeded" in use(tool(rows, digest=lambda rows: 1 / 0))


def test_results_that_json_cannot_hold():
    loop = []
    loop.append(loop)
    assert use(lambda: loop) == "[[...]]"
    assert use(lambda: "a\udc80") == "a\\udc80"
    assert use(lambda: {"day": date(2027, 1, 2), "raw": b"\xff"}).startswith('{"day":"2027-01-02"')
    assert use(lambda: (n for n in range(3))) == "[0,1,2]"
    assert use(lambda: "") == "(empty)"


def test_a_write_whose_connection_broke_is_not_repeated_unasked(provider):
    def pay():
        try:
            raise ConnectionResetError
        except OSError as error:
            raise RuntimeError("as a library wraps it") from error

    assert Agent(ScriptedModel([ask("pay")] * 2), tools=[pay]).run("Go").outcome == "pending"


def test_each_attempt_gets_the_arguments_as_they_were_approved():
    seen = []

    def pay(bill: dict):
        bill["amount"] += 10
        seen.append(bill["amount"])
        raise Transient

    use(tool(pay, retries=1), bill={"amount": 100})
    assert seen == [110, 110]


def test_a_models_key_is_hidden_for_as_long_as_the_model_lives():
    def blurt():
        raise ValueError("sk-of-one-user")

    def said():
        model = ScriptedModel([Call("blurt"), "OK"])
        return Agent(model, tools=[blurt]).run("Go").actions[0].result

    first, second = (Model("deepseek:x", api_key=" sk-of-one-user\n") for _ in range(2))
    del first
    assert said().endswith("[key]")
    del second
    assert said().endswith("sk-of-one-user")


def test_types_that_differ_only_in_order_keep_their_own_schemas():
    def either(value: int | str, other: str | int): ...

    kinds = [p["anyOf"][0]["type"] for p in tool(either).schema["properties"].values()]
    assert kinds == ["integer", "string"]
