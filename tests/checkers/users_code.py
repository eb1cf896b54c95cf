"""A user's program, for type checkers. Each line that ends in `# wrong` must be an error."""

from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, assert_type

from plainloop import (
    MCP,
    Agent,
    Context,
    Fact,
    Flow,
    Memory,
    Node,
    Pending,
    Result,
    Tool,
    tool,
)


@dataclass
class Shop:
    name: str


@dataclass
class Ticket:
    title: str


def shop_of(user: str | None) -> Shop:
    return Shop(user or "")


async def load_shop(user: str | None) -> Shop:
    return Shop(user or "")


@tool
def lookup(order_id: int, context: Context[Shop]) -> str:
    assert_type(context.deps, Shop)
    print(context.deps.price)  # wrong
    return context.deps.name


@tool(requires_approval=True, once=["order_id"])
async def refund(order_id: int, *, cents: int = 0) -> bool:
    return order_id > cents


@tool(read_only=True)
def untyped_deps(context: Context) -> None:
    assert_type(context.deps, Any)


class Desk:
    @tool
    def count(self, word: str) -> int:
        return len(word)

    @tool(read_only=True)
    async def find(self, word: str) -> list[str]:
        return [word]


async def tools_keep_their_signatures(context: Context[Shop], desk: Desk) -> None:
    assert_type(lookup(1, context), str)
    assert_type(await refund(1, cents=2), bool)
    assert_type(desk.count("a"), int)
    assert_type(await desk.find(word="a"), list[str])
    assert_type(Desk.count(desk, "a"), int)
    assert_type(tool(lookup, retries=1)(1, context), str)
    assert_type(lookup.name, str)
    lookup("1", context)  # wrong
    await refund(1, euros=2)  # wrong
    desk.count(1)  # wrong
    tool(read_onyl=True)  # wrong


def tools_of_any_signature_go_together(desk: Desk) -> None:
    mixed = [lookup, refund, desk.count]
    listed: list[Tool] = [lookup, refund, desk.find]
    print(listed[0]("any", arguments=1))
    Agent(tools=mixed)
    Agent(tools=listed)
    Agent(tools=[lookup, shop_of, MCP("mcp.json"), Agent(name="helper", output=Ticket)])
    Agent(tools=[tool(MCP("mcp.json"), untrusted=True), tool(Agent(), requires_approval=True)])
    Agent(tools=[1])  # wrong


def agents_are_inferred() -> None:
    assert_type(Agent("local"), Agent[Any, str])
    assert_type(Agent(output=Ticket), Agent[Any, Ticket])
    assert_type(Agent(output=list[Ticket]).run("Go").answer, list[Ticket])
    assert_type(Agent(deps=Shop("a")), Agent[Shop, str])
    assert_type(Agent(deps=shop_of, output=Ticket), Agent[Shop, Ticket])
    assert_type(Agent(deps=load_shop, output=Ticket), Agent[Shop, Ticket])
    assert_type(Agent(output={"type": "object"}).run("Go").answer, Any)
    assert_type(Agent[Shop, Ticket]("local", output=Ticket), Agent[Shop, Ticket])
    Agent(deps=Shop("a"), instructions=lambda context: context.deps.name)
    Agent(max_steps="many")  # wrong
    Agent(max_stepz=3)  # wrong


async def results_have_the_output_type(agent: Agent[Shop, Ticket]) -> None:
    result = agent.run("Go", deps=Shop("a"))
    assert_type(result, Result[Ticket])
    assert_type(result.answer, Ticket)
    assert_type((await agent.arun("Go")).answer, Ticket)
    assert_type(agent.resume(result.id, approve=result.pending), Result[Ticket])
    assert_type(agent.result(result.id), Result[Ticket])
    assert_type(agent.cancel(result.id), Result[Ticket])
    assert_type(agent.deliver("key"), Result[Ticket] | None)
    assert_type(agent.replace(name="other"), Agent[Shop, Ticket])
    print(result.answer.body)  # wrong
    agent.run("Go", deps=Ticket("a"))  # wrong
    agent.run("Go", thred="a")  # wrong


def blocking_forms_keep_their_types(agent: Agent[Shop, Ticket], memory: Memory) -> None:
    assert_type(agent.submit("Go"), str)
    assert_type(agent.send("id", "Hi"), bool)
    assert_type(agent.pending(user="u"), list[Pending])
    assert_type(memory.recall("tea", user="u"), list[Fact])
    agent.send("id", "Hi", usr="u")  # wrong
    memory.recall(1)  # wrong


def parameters_are_optional(typed: Agent[Shop, Ticket]) -> Coroutine[Any, Any, Result]:
    bare: Agent = typed
    only_deps: Agent[Shop] = typed
    flow: Agent = Flow(Node("look", lookup))
    assert_type(bare.run("Go").answer, Any)
    print(only_deps, flow)
    return typed.arun("Go")
