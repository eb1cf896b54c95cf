"""What benchmarks/features.py times: for each feature and size, an agent and its goal."""

import itertools
import os
import random
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

from scripted import RECEIPT, goal

import plainloop
from plainloop import Agent, Context, Flow, Model, Node, Quota, Tool, tool
from plainloop.testing import ScriptedModel

UNLIMITED = {"max_steps": 10**6, "max_tokens": 10**12, "max_seconds": 10**4}
FORMATS = {"Chat": "m", "Responses": "openai:m", "Messages": "anthropic:m"}


class Job(NamedTuple):
    agent: Agent
    goal: str
    options: dict = {}
    fill: Callable[[], object] = lambda: None  # what is in the store beforehand
    commands: tuple[str, ...] = ()  # others to time on that store


@tool(read_only=True)
def read(task: str) -> dict:
    """Return about 1 kB."""
    return {"receipt": RECEIPT + task[:9], "lines": [f"第 {n} 行, line {n}" for n in range(45)]}


def write(task: str) -> str:
    return RECEIPT + task[:9]


def model(name="m", window=10**8, **options):
    place = {"base_url": os.environ["MODEL_URL"], "api_key": "unused"}
    return Model(name, price=(0, 0), context_window=window, **place, **options)


def agent(*tools, name="m", **options):
    return Agent(model(name), tools=tools, **UNLIMITED | options)


def steps(called="read", **options):
    return lambda count: Job(agent(read, write, **options), goal(called, count - 1))


def prompted(count):
    made = Agent(model(tool_mode="prompted"), tools=[read], **UNLIMITED)
    return Job(made, goal("read", count - 1))


def pieces(name, kind):
    sized = (lambda n: goal("write", 1, n)) if kind == "arguments" else lambda n: goal(answer=n)
    return lambda count: Job(agent(write, name=name), sized(count * 8))


def other_tools(count):
    schema = {"type": "object", "properties": {"id": {"type": "string", "description": "An id."}}}
    return [Tool(f"tool{n}", "Does one thing. " * 10, schema, write) for n in range(count)]


def many_tools(count):
    return Job(agent(read, *other_tools(count)), goal("read", 9))


def searched_tools(count):
    return Job(agent(plainloop.ToolSearch([read, *other_tools(count)])), goal("call_tool", 9))


def script(calls):
    return Job(agent(plainloop.CodeMode([read])), goal("run_code", 1, calls))


def skills(count):
    for number in range(count):
        os.makedirs(f"skills/s{number}", exist_ok=True)
        with open(f"skills/s{number}/SKILL.md", "w", encoding="utf-8") as file:
            file.write(f"---\nname: s{number}\ndescription: Does one thing.\n---\nDo it.")
    return Job(agent(read, plainloop.Skills("skills")), goal("read", 9))


def progress(reports):
    @tool(read_only=True)
    def export(task: str, context: Context) -> str:
        for number in range(reports):
            context.progress("working", number, reports)
        return RECEIPT

    return Job(agent(export), goal("export", 1))


def under_quota(count):
    priced = Model("m", price=(1, 4), base_url=os.environ["MODEL_URL"], api_key="unused")
    quota = Quota(cents=10**9, per=timedelta(days=1))
    made = Agent(priced, tools=[read], quota=quota, max_cost_cents=10**6, **UNLIMITED)
    return Job(made, goal("read", count - 1), {"user": "u"})


def tools_by_user(count):
    def tools(context):
        return [read, *(tool(write, name=f"tool{n}") for n in range(count))]

    return Job(Agent(model(), tools=tools), goal("read", 9))


def large_result(megabytes):
    text = RECEIPT + "一行 a line\n" * (megabytes * 10**6 // 14)
    return Job(agent(tool(lambda task: text, name="dump", read_only=True)), goal("dump", 1))


def long_thread(window):
    def prepare(turns):
        made = Agent(model(window=window), tools=[read])
        said = f"{'word ' * 30}{goal()}"

        def fill():
            for _ in range(turns):
                made.run(said, thread="t")

        return Job(made, said, {"thread": "t"}, fill)

    return prepare


def full_store(runs):
    def fill():
        with Agent(ScriptedModel(itertools.repeat("Done."))) as filler:
            for number in range(runs):
                filler.run(f"Where is order {number}?", user=f"user-{number % 1000}")

    commands = "--help", "runs", "runs --outcome running", "show {run}", "delete {run}"
    return Job(agent(read), goal("read", 9), {}, fill, commands)


def full_memory(facts):
    chance, memory = random.Random(1), plainloop.Memory()
    weights = list(itertools.accumulate(1 / rank for rank in range(1, 20_000)))

    def words(count):  # by Zipf's law, as in real text
        return " ".join(
            f"w{n}" for n in chance.choices(range(19_999), cum_weights=weights, k=count)
        )

    def fill():
        memory.remember([words(12) for _ in range(facts)], user="u")

    commands = "memory add {run} --user u", "memory search w99 --user u"
    return Job(agent(read, memory=memory), f"{words(8)} {goal()}", {"user": "u"}, fill, commands)


def flow(make_work):
    def prepare(count):
        edges = [[f"n{n + 1}"] for n in range(count - 1)] + [[]]
        nodes = [Node(f"n{n}", make_work(), then=e, read_only=True) for n, e in enumerate(edges)]
        return Job(Flow(*nodes, model=model(), **UNLIMITED), goal())

    return prepare


def branches(count):
    names = [f"n{n}" for n in range(count)]
    start, end = Node("start", lambda: 0, then=names), Node("end", lambda: 0)
    nodes = [Node(name, Agent(), then="end") for name in names]
    return Job(Flow(start, *nodes, end, model=model(), **UNLIMITED), goal())


FEATURES = {
    **{f"steps, {wire}": (20, steps(name=name)) for wire, name in FORMATS.items()},
    "steps, a long run": (200, steps()),
    "steps, tools in the prompt": (20, prompted),
    "steps that write": (20, steps("write")),
    "steps with a guard and a watcher": (20, steps(guard=lambda e, _: e, on_event=lambda _: None)),
    "steps that wait for approval": (20, steps("write", approve_writes=True)),
    "steps under a quota": (20, under_quota),
    "calls in one script": (20, script),
    "reports of progress": (1000, progress),
    "sub-agents": (10, lambda count: Job(agent(Agent(name="child")), goal("child", count))),
    "functions in a flow": (100, flow(lambda: lambda: 0)),
    "agents in a flow": (10, flow(Agent)),
    "agents side by side": (100, branches),
    **{
        f"pieces of {kind}, {wire}": (2000, pieces(name, kind))
        for kind in ("text", "arguments")
        for wire, name in FORMATS.items()
    },
    "MB in one result": (1, large_result),
    "tools": (20, many_tools),
    "tools, given by a function": (20, tools_by_user),
    "tools behind a search": (200, searched_tools),
    "skills": (10, skills),
    "earlier turns, 8k window": (100, long_thread(8000)),
    "earlier turns, 1M window": (100, long_thread(10**6)),
    "runs in the store": (10_000, full_store),
    "facts in memory": (10_000, full_memory),
}

if "FEATURE" in os.environ:  # this file is also the app of the doors that are processes
    app = FEATURES[os.environ["FEATURE"]][1](int(os.environ["SIZE"])).agent
