"""A conversation with a wait, a question, messages and notifications, killed at the Nth chance.

The chances are: after each change to the store, and before and after each effect.
"""

import os
from pathlib import Path

from crashing_app import chance, effect, refund

from plainloop import Agent, Context, ModelInfo, Rate, Reply, Wait, tool, toolbox
from plainloop.runs import notifying, start
from plainloop.testing import call

HASTE = [(notifying, "LEASE_SECONDS", 0.03), (start, "JOIN_POLL_SECONDS", 0.002)]
CHANGES = "append claim post close_mailbox deliver expect postpone discard"


class Clerk:
    """Exports, asks and refunds, whatever is said in between."""

    async def prepare(self):
        return ModelInfo("clerk", (Rate(0, 0),))

    async def complete(self, request, on_text):
        if request.messages[-1].text == "How long?":
            return Reply("Soon.")
        results = [message.text for message in request.messages if message.role == "tool"]
        plan = {
            "a file": call("export"),
            "Order A.": call("ask_user", question="Which order?"),
            "refund": call("refund"),
        }
        calls = [each for result, each in plan.items() if result not in results]
        return Reply(calls=(calls[0],)) if calls else Reply("All done.")


@tool(repeatable=True)
def export(context: Context):
    effect(f"export {context.idempotency_key}")
    return Wait("job")


async def notify(event):
    effect(f"told of {event.id}")


def build():
    return Agent(Clerk(), name="clerk", tools=[export, toolbox.ask_user, refund], notify=notify)


def done_before(line):
    return line in Path("effects.txt").read_text("utf-8").splitlines()


def talk(agent):
    """Do what the user, a webhook and staff do. It can be begun again at any point."""
    first = agent.run("Go.", thread="t", key="1")
    assert agent.run("How long?", thread="t", key="2").answer == "Soon."
    agent.deliver("job", "a file")
    agent.deliver("job", "another file")
    result = agent.run("Order A.", thread="t", key="3")
    assert result.id == first.id
    if not done_before("sending"):
        effect("sending")
        assert agent.send(first.id, "Thanks.")
        effect("accepted")
    while result.outcome == "pending":
        [item] = result.pending
        decision = {"results": {item: "refund"}} if done_before("refund") else {"approve": item}
        result = agent.resume(first.id, **decision)
    return result


def talk_until_killed(point):
    os.environ["KILL_AT"] = str(point)
    for module, name, value in HASTE:
        setattr(module, name, value)
    agent = build()
    for name in CHANGES.split():
        setattr(agent.journal, name, _deadly(getattr(agent.journal, name)))
    talk(agent)


def _deadly(change):
    async def change_then_die(*arguments, **options):
        result = await change(*arguments, **options)
        chance()
        return result

    return change_then_die
