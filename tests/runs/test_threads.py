"""Conversations: threads, a caller's own history, and runs that are cut short."""

import asyncio
import gc
import shutil
import threading
import weakref

import pytest
from provider import call

from plainloop import Agent, RunBusy, SetupError, testing, tool
from plainloop.events import Replied
from plainloop.runs import threads
from plainloop.testing import ScriptedModel

REFUND = call("refund", order_id="A", amount=149)


def said(request):
    return [message["content"] for message in request["messages"][1:]]


def test_a_thread_continues_and_belongs_to_its_user(shop, provider):
    provider.say(
        call("lookup", order_id="A"), "Noted.", "?", "?", call("lookup", order_id="B"), "417"
    )
    shop.agent().run("My locker is 417.", thread="main", user="u1")
    shop.agent().run("Which locker?", thread="main", user="u2")
    shop.agent().run("Which locker?", thread="main")
    assert "417" not in str(provider.requests[2:])

    result = shop.agent().run("Which locker?", thread="main", user="u1")
    earlier = provider.requests[1]["messages"]
    assert provider.requests[-1]["messages"][: len(earlier)] == earlier
    assert (result.steps, len(result.actions)) == (2, 1)


def test_runs_of_a_thread_go_one_at_a_time(provider):
    provider.say(lambda request: str(len(request["messages"])))

    async def at_once():
        agents = [Agent(provider.model()) for _ in range(6)]
        return await asyncio.gather(*(agent.arun("Go", thread="t") for agent in agents))

    assert sorted(int(result.answer) for result in asyncio.run(at_once())) == [2, 4, 6, 8, 10, 12]


def test_a_new_message_keeps_the_approval_and_drops_the_calls_behind_it(shop, provider):
    provider.say([REFUND, call("lookup", order_id="A")], "Soon.", "Refunded.")
    agent = shop.agent(approve_writes=True)
    old = agent.run("Refund A", thread="t")
    assert agent.run("How long?", thread="t").answer == "Soon."
    waiting, dropped = provider.results()
    assert ("is waiting" in waiting, "did not run" in dropped) == (True, True)
    assert [item.later_messages for item in agent.pending()] == [["How long?"]]

    assert agent.resume(old.id, approve=old.pending).answer == "Refunded."
    assert (shop.refunds, shop.lookups, agent.pending()) == ([("A", 149)], [], [])


def test_an_escalated_run_cannot_fork_its_thread(shop, provider):
    provider.say(REFUND, REFUND, REFUND)
    agent = shop.agent()
    old = agent.run("Refund A", thread="t", max_steps=1)
    assert agent.run("Refund A", thread="t").outcome == "pending"  # a retry does not pay twice
    assert agent.result(old.id).reason == "steps"
    assert agent.resume(old.id, max_steps=9).reason == "superseded"


def test_history_goes_in_and_comes_back(shop, provider):
    provider.say(call("lookup", order_id="A"), "149.", REFUND, "Done.")
    agent = shop.agent()
    first = agent.run("How much?", history=[{"role": "system", "content": "Be brief."}])
    assert provider.requests[0]["messages"][0]["content"].endswith("Be brief.")
    assert [m["role"] for m in first.messages] == [
        "system",
        "user",
        "assistant",
        "tool",
        "assistant",
    ]

    second = agent.run("Refund it", history=first.messages)
    assert second.messages[:5] == first.messages
    assert (second.outcome, said(provider.requests[2])[-2:]) == ("done", ["149.", "Refund it"])


def test_a_rough_history_becomes_a_valid_request(shop, provider):
    made = {"id": "x", "function": {"name": "lookup", "arguments": '{"order_id": "A'}}
    history = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": None, "tool_calls": [made, made]},
        {"role": "tool", "tool_call_id": "x", "content": "one"},
        {"role": "assistant", "content": ""},
    ]
    provider.say("OK.")
    shop.agent().run("Go", history=history)
    assert [text[:9] for text in provider.results()] == ["one", "No result"]
    for bad in ({"content": "?"}, "Hi"):
        with pytest.raises(SetupError, match=r"history\[0\]"):
            shop.agent().run("Go", history=[bad])
    with pytest.raises(SetupError, match="no call just before it"):
        shop.agent().run("Go", history=[*history, {"role": "tool", "tool_call_id": "y"}])


def test_a_history_may_open_on_results_whose_calls_were_cut_away(shop, provider):
    history = [{"role": "tool", "tool_call_id": name, "content": "full"} for name in "ab"]
    provider.say("OK.")
    shop.agent().run("And now?", history=[*history, {"role": "assistant", "content": "It is."}])
    assert [m["content"] for m in provider.requests[0]["messages"][1:]] == ["It is.", "And now?"]


class Slow:
    def __init__(self):
        self.entered, self.calls = threading.Event(), 0

    async def __call__(self):
        self.calls += 1
        self.entered.set()
        await asyncio.sleep(600 if self.calls == 1 else 0)


def cancel_inside(agent, slow, **options):
    async def main():
        task = asyncio.create_task(agent.arun("Go", **options))
        await asyncio.to_thread(slow.entered.wait, 30)
        with pytest.raises(RunBusy):
            await agent.aresume((await agent.aruns())[0].id)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    return agent.result(agent.runs()[0].id)


def test_a_cancelled_read_runs_again_on_resume(provider):
    provider.say(call("Slow"), "Done.")
    agent = Agent(provider.model(), tools=[tool(slow := Slow(), read_only=True)])
    result = cancel_inside(agent, slow)
    assert result.reason == "cancelled"
    assert (agent.resume(result.id).answer, slow.calls) == ("Done.", 2)


def test_a_cancelled_write_is_reported_to_the_thread_and_not_run_again(provider):
    provider.say(call("Slow"), call("Slow"))
    agent = Agent(provider.model(), tools=[slow := Slow()])
    cancel_inside(agent, slow, thread="t")
    assert (agent.run("Hello?", thread="t").outcome, slow.calls) == ("pending", 1)
    assert "interrupted" in provider.results()[0]


def test_cancel_reaches_a_run_through_the_store(provider):
    provider.say(call("Slow"))
    agent = Agent(provider.model(), tools=[slow := Slow()])
    results = []
    worker = threading.Thread(target=lambda: results.append(agent.run("Go")))
    worker.start()
    slow.entered.wait(30)
    run_id = Agent().runs()[0].id
    assert Agent().result(run_id).outcome == "running"
    assert Agent().cancel(run_id).reason == "cancelled"
    worker.join()
    assert results[0].reason == "cancelled"


def test_cancel_withdraws_an_approval(shop, provider):
    provider.say(REFUND)
    agent = shop.agent(approve_writes=True)
    result = agent.run("Go")
    assert agent.cancel(result.id).pending == []
    with pytest.raises(SetupError, match="withdrawn"):
        agent.resume(result.id, approve=result.pending)
    assert agent.resume(result.id).pending[0].id != result.pending[0].id
    assert shop.refunds == []


@pytest.mark.parametrize("blocking", [True, False])
def test_an_abandoned_stream_starts_no_write_and_resumes(shop, provider, blocking):
    provider.say(REFUND, "Done.")
    agent = shop.agent()

    async def main():
        if blocking:
            run_id = next(e.run_id for e in agent.stream("Go") if isinstance(e, Replied))
        else:
            async for event in agent.astream("Go"):
                if isinstance(event, Replied):
                    run_id = event.run_id
                    break
        assert (await agent.aresult(run_id, wait=30)).reason == "cancelled"
        assert shop.refunds == []
        return await agent.aresume(run_id)

    assert (asyncio.run(main()).answer, shop.refunds) == ("Done.", [("A", 149)])


def test_no_write_starts_after_a_run_cancels_itself(shop, provider):
    provider.say(REFUND)
    agent = shop.agent(on_event=lambda e: isinstance(e, Replied) and agent.cancel(e.run_id))
    assert (agent.run("Go").reason, shop.refunds) == ("cancelled", [])


def test_a_deleted_run_is_gone_from_its_thread_at_once(provider):
    provider.say(lambda _: "OK.")
    agent = Agent(provider.model())
    first, second = (agent.run(goal, thread="t") for goal in ("A secret", "Two"))
    Agent().delete(id=first.id)
    agent.run("Three", thread="t")
    fourth = agent.run("Four", thread="t")
    assert said(provider.requests[-1]) == ["Two", "OK.", "Three", "OK.", "Four"]
    assert (len(second.messages), fourth.messages) == (4, agent.result(fourth.id).messages)


def test_two_copies_of_a_store_go_their_own_ways(shop, provider):
    provider.say(call("refund", order_id="A", amount=1))
    with shop.agent(store="one.db", approve_writes=True) as one:
        paused = one.run("Refund A", thread="t")
    shutil.copy("one.db", "two.db")
    two = one.replace(store="two.db")
    provider.say(call("refund", order_id="B", amount=2), call("refund", order_id="C", amount=3))
    one.resume(paused.id, approve=paused.pending)
    two.resume(paused.id, approve=paused.pending)
    for agent, order in ((one, "B"), (two, "C")):
        assert agent.result(paused.id).pending[0].arguments["order_id"] == order
    for agent, order, other in ((one, "B", "C"), (two, "C", "B")):
        provider.say("Done.")
        agent.run("Never mind", thread="t")
        assert f'\\"{order}\\"' in (sent := provider.bodies[-1].decode())
        assert f'\\"{other}\\"' not in sent


def test_a_model_that_is_built_for_each_turn_does_not_stay_with_the_thread(provider):
    provider.say(lambda _: "OK")
    models = []
    for _ in range(4):
        Agent(model := provider.model()).run("Hello", thread="t")
        models.append(weakref.ref(model))
    gc.collect()
    assert [each() is None for each in models] == [True, True, True, False]


def test_only_the_first_of_the_messages_that_wait_asks_for_its_turn(monkeypatch):
    asking, claim_turn = [], threads.claim_turn

    async def counted(run, held, **options):
        asking.append(run.state.started.turn)
        return await claim_turn(run, held, **options)

    async def scenario():
        go = asyncio.Event()

        @tool(read_only=True)
        async def hold():
            """Hold."""
            await go.wait()

        agent = Agent(ScriptedModel([testing.call("hold"), *"abcde"]), tools=[hold])
        runs = []
        for number in range(5):
            runs.append(asyncio.create_task(agent.arun("Hi", thread="t")))
            while len(await agent.aruns()) <= number:
                await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        monkeypatch.setattr(threads, "claim_turn", counted)
        while len(asking) < 5:
            await asyncio.sleep(0.01)
        assert set(asking) == {1}
        go.set()
        assert [result.answer for result in await asyncio.gather(*runs)] == [*"abcde"]

    asyncio.run(scenario())
