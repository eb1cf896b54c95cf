"""One job, done by a flow, a script or another agent, through waits, doubts, talk and deaths.

The ledger is outside plainloop. Staff decide each doubt by it, so no effect may happen twice.
"""

import contextlib
import json
import os
import random
from collections import Counter
from datetime import timedelta

import pytest
from brain import orders

from plainloop import (
    Agent,
    Call,
    CodeMode,
    Flow,
    Handoff,
    ModelInfo,
    Node,
    Rate,
    Reply,
    StoreError,
    Usage,
    Wait,
    tool,
    toolbox,
)
from plainloop.evals import replay
from plainloop.journal.sqlite.journal import SQLiteJournal
from plainloop.testing import call

SHAPES = ("chain", "branches", "script", "gather", "sub-agent", "its script", "hand-off")
WRITES = ("pay", "refund", "wire", "paid_unheard", "lost")
READS = ("sleep", "ask")
STORIES = int(os.environ.get("STORIES", 2 * len(SHAPES)))


class Persistent:
    """A model that makes the calls in its goal, whatever else it is told."""

    async def prepare(self):
        return ModelInfo("persistent", (Rate(0, 0),), max_output=100)

    async def complete(self, request, on_text):
        messages = request.messages
        goal = max(n for n, each in enumerate(messages) if each.source == "goal")
        plan = json.loads(messages[goal].text) if messages[goal].text.startswith("[[") else []
        made = sum(each.role == "assistant" for each in messages[goal:])
        calls = tuple(Call(*pair) for pair in plan[made]) if made < len(plan) else ()
        return Reply("" if calls else "Done.", calls, usage=Usage(10, 10))


class Story:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.shape = SHAPES[seed % len(SHAPES)]
        self.steps = {f"order_{n}": self.random.choice(WRITES + READS) for n in range(3)}
        self.ledger, self.tries = Counter(), Counter()
        self.commits_left = None  # until the process dies

    def pay(self, order: str) -> str:
        self.ledger[order] += 1
        return "paid"

    def refund(self, order: str) -> str:
        return self.pay(order)

    def wire(self, order: str) -> Wait:
        self.pay(order)
        return Wait(order)

    def paid_unheard(self, order: str) -> str:
        self.pay(order)
        raise TimeoutError

    def lost(self, order: str) -> str:
        self.tries[order] += 1
        if self.tries[order] == 1:
            raise TimeoutError
        return self.pay(order)

    def sleep(self, order: str) -> Wait:
        return Wait(timeout=timedelta(0))

    def ask(self, order: str):
        return toolbox.ask_user.fn(f"What about {order}?")

    def agent(self):
        tools = [tool(getattr(self, name), **marks_of(name)) for name in WRITES + READS]
        if self.shape in ("chain", "branches"):
            return self.flow()
        if self.shape != "sub-agent":
            tools = [CodeMode(tools)]
        if self.shape not in ("script", "gather"):
            clerk = Agent(name="clerk", tools=tools)
            tools = [Handoff(clerk) if self.shape == "hand-off" else clerk]
        return Agent(Persistent(), tools=tools)

    def flow(self):
        def node(order, then):
            name = self.steps[order]
            return Node(order, lambda: getattr(self, name)(order), then=then, **marks_of(name))

        names = list(self.steps)
        is_chain = self.shape == "chain"
        following = [*names[1:], "end"] if is_chain else ["end"] * len(names)
        is_the_job = {"job": lambda goal: goal == "Do the job."}
        return Flow(
            Node("start", lambda goal: goal, read_only=True, choose=is_the_job, then="end"),
            Node("job", lambda: 1, read_only=True, then=names[0] if is_chain else names),
            *map(node, names, following),
            Node("end", lambda: "Done.", read_only=True),
        )

    def goal(self):
        calls = [f"{name}(order='{order}')" for order, name in self.steps.items()]
        lines = [f"try:\n  await {each}\nexcept RuntimeError:\n  pass" for each in calls]
        script = call("run_code", code="\n".join(lines))
        plain = orders(*(call(name, order=order) for order, name in self.steps.items()))
        return {
            "script": orders(script),
            "gather": orders(call("run_code", code=f"await asyncio.gather({', '.join(calls)})")),
            "sub-agent": orders(call("clerk", task=plain)),
            "its script": orders(call("clerk", task=orders(script))),
            "hand-off": orders(call("transfer_to_clerk"), script),
        }.get(self.shape, "Do the job.")

    def request(self, method, *arguments, **options):
        """Make a request to a process that may die at any commit, and then to a new one."""
        self.commits_left = self.random.choice([None, self.random.randrange(10)])
        try:
            with contextlib.suppress(StoreError), self.agent() as agent:
                return getattr(agent, method)(*arguments, **options)
        finally:
            self.commits_left = None
        with self.agent() as agent:
            return getattr(agent, method)(*arguments, **options)

    def attend_to(self, item, key):
        order = item.arguments.get("order", item.name)
        if item.kind == "question" or self.random.random() < 0.15:
            self.request("run", "Hello?", thread="t", key=key)
        elif item.kind == "event":
            self.request("deliver", order, "arrived")
        elif item.kind == "timer":
            self.request("resume", item.run_id)
        elif item.kind == "in_doubt" and self.ledger[order]:
            self.request("resume", item.run_id, results={item: "It went through."})
        else:
            self.request("resume", item.run_id, approve=[item])


def marks_of(name):
    return {"read_only": name in READS, "requires_approval": name == "refund"}


@pytest.mark.parametrize("seed", range(STORIES))
def test_no_effect_happens_twice_and_nothing_is_left_open(seed, monkeypatch):
    story, append = Story(seed), SQLiteJournal.append

    async def append_or_die(*arguments, **options):
        if story.commits_left == 0:
            raise StoreError("The process has died.")
        if story.commits_left:
            story.commits_left -= 1
        await append(*arguments, **options)

    monkeypatch.setattr(SQLiteJournal, "append", append_or_die)
    run_id = story.request("run", story.goal(), thread="t", key="job").id
    with story.agent() as agent:
        for turn in range(30):
            if items := agent.pending():
                story.attend_to(story.random.choice(items), key=f"turn {turn}")
        assert agent.pending() == []
        assert set(story.ledger.values()) <= {1}
        result = agent.result(run_id)
        assert result.outcome == "done" or result.reason == "superseded"
        if len(agent.runs(thread="t")) == 1:  # a message may stop a script, or drop a call
            assert set(story.ledger) == {o for o, name in story.steps.items() if name in WRITES}
        assert [run.difference for run in replay(agent, run_id) if not run.same] == []
