"""A script with `gather`, `random`, the clock and an approval, killed at the Nth chance."""

from crashing_app import chance, effect

from plainloop import Agent, CodeMode, tool
from plainloop.testing import ScriptedModel, call

SCRIPT = """
import random, time
async def settle(name):
    await look(name=name)
    return await pay(name=name, token=f"{random.random()}/{time.time()}")
paid = await asyncio.gather(settle("a"), settle("b"))
await close(paid=paid)
"""


@tool(read_only=True)
def look(name: str):
    return name


def pay(name: str, token: str):
    return effect(f"pay {name} {token}")


@tool(requires_approval=True)
def close(paid: list[str]):
    return effect(f"close {','.join(paid)}")


def reply(request):
    last = request.messages[-1]
    return last.text if last.role == "tool" else call("run_code", code=SCRIPT)


def build():
    return Agent(ScriptedModel([reply] * 3), name="payer", tools=[CodeMode([look, pay, close])])


if __name__ == "__main__":
    agent = build()
    append = agent.journal.append

    async def deadly_append(*arguments):
        await append(*arguments)
        chance()

    agent.journal.append = deadly_append
    result = agent.run("Go")
    agent.resume(result.id, approve=result.pending)
