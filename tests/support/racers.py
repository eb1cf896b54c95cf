"""What each process does in runs/test_races.py. The ledger is a file that they all append to."""

import asyncio
import random
import time
from datetime import timedelta
from pathlib import Path

from brain import Obedient, orders, until

from plainloop import Agent, Quota, Wait, tool
from plainloop.testing import call

ROUNDS = 8


def note(line):
    with open("ledger.txt", "a", encoding="utf-8") as file:
        file.write(f"{line}\n")


def ledger():
    return Path("ledger.txt").read_text("utf-8").splitlines()


class Slow(Obedient):
    """Takes a moment, and notes the user's messages in each request."""

    async def complete(self, request, on_text):
        note(" ".join(each.text for each in request.messages if each.source in ("goal", "sent")))
        await asyncio.sleep(random.uniform(0, 0.01))
        return await super().complete(request, on_text)


def pay(order: int):
    note(order)


def shop(model=None, **options):
    tools = [pay, tool(pay, name="pay_once", once=["order"])]
    tools.append(tool(name="export", read_only=True)(lambda job: Wait(f"job {job}")))
    return Agent(model or Obedient(), name="shop", tools=tools, **options)


def rounds(agent, line_up):
    agent.runs()  # so that connecting is no part of the race
    for number in range(ROUNDS):
        line_up()
        yield number


def pay_once(racer, line_up):
    with shop() as agent:
        goals = (orders(call("pay_once", order=n)) for n in rounds(agent, line_up))
        return [agent.run(goal, user=f"user {racer}").outcome for goal in goals]


def repeat_a_key(racer, line_up):
    results = []
    with shop() as agent:
        for n in rounds(agent, line_up):
            thread = "t" if n % 2 else None
            results.append(agent.run(orders(call("pay", order=n)), key=str(n), thread=thread))
    return [(result.id, result.answer) for result in results]


def wait_or_deliver(racer, line_up):
    with shop() as agent:
        for n in rounds(agent, line_up):
            if racer == 0:
                agent.run(orders(call("export", job=n), call("pay", order=n)))
            else:
                time.sleep(random.uniform(0, 0.02))
                agent.deliver(f"job {n}", f"from {racer}")


def end_or_send(racer, line_up):
    accepted = {}
    with shop(Slow()) as agent:
        for n in rounds(agent, line_up):
            if racer == 0:
                agent.run("Hi", user=str(n))
                continue
            while not (found := agent.runs(user=str(n))):
                time.sleep(0.001)
            time.sleep(random.uniform(0, 0.015))
            accepted[f"{racer}.{n}"] = agent.send(found[0].id, f"{racer}.{n}")
    return accepted


def write_in_order(racer, line_up):
    """Write as soon as the message before is on record, which is before it has been answered."""
    with shop(Slow()) as agent:
        line_up()
        for number in range(racer, 12, 3):
            until(lambda number=number: len(agent.runs()) == number)
            assert agent.run(str(number), thread="t").outcome == "done"


def spend(racer, line_up):
    quota = Quota(cents=1.0001, per=timedelta(days=1))
    with shop(Slow(price=(0, 10)), quota=quota) as agent:  # each request costs 0.1 cents
        return [agent.run("Hi", user="ann").reason for _ in rounds(agent, line_up)]
