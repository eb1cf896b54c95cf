"""A ceiling for each user, over all of their runs."""

import asyncio
from datetime import timedelta

import pytest
from brain import Obedient, orders, until
from stores import *  # noqa: F403

from plainloop import Agent, Quota, SetupError
from plainloop.testing import call

DAY = timedelta(days=1)


class Slow(Obedient):
    async def complete(self, request, on_text):
        await asyncio.sleep(0.02)
        return await super().complete(request, on_text)


def agent_with(quota, **options):
    return Agent(Slow(price=(0, 100)), quota=quota, **options)  # a cent for each request


@pytest.mark.usefixtures("either_store")
def test_runs_at_once_spend_all_of_it_and_no_more():
    agent = agent_with(Quota(cents=5, per=DAY))

    async def main():
        return await asyncio.gather(*(agent.arun("Hi", user="ann") for _ in range(12)))

    results = asyncio.run(main())
    assert sorted(str(result.reason) for result in results) == ["None"] * 5 + ["quota"] * 7
    agent.delete(user="ann")
    assert [agent.run("Hi", user=user).reason for user in ("ann", "bob")] == ["quota", None]


def test_sub_agents_pay_from_it():
    agent = agent_with(Quota(cents=1, per=DAY), tools=[Agent(name="helper")])
    result = agent.run(orders(call("helper", task="Hi")), user="ann")
    assert (result.reason, result.cost_cents) == ("quota", 1)


def test_a_team_with_two_quotas_pays_once():
    helper = Agent(name="helper", quota=Quota(cents=4, per=DAY))
    agent = agent_with(Quota(cents=3, per=DAY), tools=[helper])
    assert agent.run(orders(call("helper", task="Hi")), user="ann").cost_cents == 3
    assert agent.run("Hi", user="ann").reason == "quota"


def test_it_has_room_again_after_its_period():
    agent = agent_with(Quota(cents=1, per=timedelta(seconds=0.2)))
    stopped = until(lambda: (result := agent.run("Hi", user="ann")).reason and result)
    until(lambda: agent.resume(stopped.id).outcome == "done")
    assert stopped.reason == "quota"


@pytest.mark.parametrize(("cents", "per"), [(-1, DAY), ("5", DAY), (5, 86400), (5, timedelta(0))])
def test_a_bad_quota_is_refused(cents, per):
    with pytest.raises(SetupError, match="quota"):
        Quota(cents=cents, per=per)


def test_a_request_that_is_cut_off_before_any_text_counts():
    class Silent(Obedient):
        async def complete(self, request, on_text):
            await asyncio.Event().wait()

    agent = Agent(Silent(price=(0, 100)), quota=Quota(cents=2, per=DAY), max_seconds=0.3)
    assert [agent.run("Hi", user="ann").reason for _ in range(3)] == ["time", "time", "quota"]


def test_a_model_whose_output_has_no_bound_is_refused():
    class Unbounded(Obedient):
        async def prepare(self):
            return (await super().prepare()).replace(obeys_cap=False)

    result = Agent(model := Unbounded(price=(1, 1)), quota=Quota(cents=2, per=DAY)).run("Hi")
    assert (result.reason, "obeys no cap" in result.summary, model.requests) == ("quota", True, [])
