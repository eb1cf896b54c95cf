"""A run with reads, writes and an approval, in a process that kills itself at the Nth chance.

The chances are: before and after each journal append, and before and after each tool's effect.
"""

import os
import signal
import sys

from plainloop import Agent, Context, Model, tool

chances = 0


def chance():
    global chances
    chances += 1
    if chances == int(os.environ.get("KILL_AT", 0)):
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def effect(line):
    chance()
    with open("effects.txt", "a", encoding="utf-8") as log:
        log.write(line + "\n")
    chance()
    return line


@tool(read_only=True)
def look(at: str):
    return effect(f"look {at}")


@tool(repeatable=True)
def reserve(context: Context):
    effect(f"reserve {context.idempotency_key}")
    return "reserved"


@tool(requires_approval=True)
def refund():
    return effect("refund")


def notify():
    return effect("notify")


def build(url):
    model = Model("m", base_url=url, price=(1, 4))
    clerk = Agent(name="clerk", tools=[notify])
    return Agent(model, tools=[look, reserve, refund, clerk])


if __name__ == "__main__":
    agent = build(sys.argv[1])
    append = agent.journal.append

    async def deadly_append(*arguments):
        chance()
        await append(*arguments)
        chance()

    agent.journal.append = deadly_append
    result = agent.run("Go")
    agent.resume(result.id, approve=result.pending)
