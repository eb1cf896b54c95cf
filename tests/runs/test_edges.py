"""Faults at the edges of a run: its set-up, its stored answer, and what is left of it."""

import asyncio
import gc
import os
import threading
from pathlib import Path

import pytest
from brain import Bank, in_background, orders
from pydantic import BaseModel

from plainloop import Agent, Call, ModelError, SetupError
from plainloop.state import State
from plainloop.testing import ScriptedModel, call


@pytest.mark.parametrize("error", [ModelError("No token."), TimeoutError(), KeyError()], ids=repr)
def test_a_model_that_cannot_get_ready_in_mid_run_ends_in_a_result(error):
    class Flaky(ScriptedModel):
        async def prepare(self):
            if self.requests:
                raise error
            return await super().prepare()

    assert Agent(Flaky([call("none")])).run("Go").reason == "model_error"


def test_one_users_blocking_deps_hold_nobody_else_up():
    both = threading.Barrier(2, timeout=30)
    agent = Bank().agent(deps=lambda user: both.wait())
    callers = [in_background(lambda: agent.run("Hi")) for _ in range(2)]
    assert [caller().outcome for caller in callers] == ["done", "done"]


def test_a_stored_answer_never_changes_its_type_in_silence():
    class Before(BaseModel):
        x: int

    class After(Before):
        y: int

    old = Agent(ScriptedModel(['{"x": 1}']), output=Before).run("Go")
    result = Agent(output=After).result(old.id)
    with pytest.raises(SetupError, match="y: Field required"):
        _ = result.answer
    assert str(result) == result.to_dict()["answer"] == '{"x": 1}'


def test_a_deleted_run_leaves_the_process():
    agent = Bank().agent()
    for goal in ("ZEBRA", "Hello"):
        agent.run(goal, thread="t", user="gone")
    agent.delete(user="gone")
    gc.collect()
    assert not [x for x in gc.get_objects() if type(x) is State and x.started.user == "gone"]


@pytest.mark.skipif(os.name != "posix", reason="it reads POSIX permissions")
def test_a_store_that_existed_empty_becomes_owner_only():
    Path("s.db").touch(0o644)
    Bank().agent(store="s.db").run("Hi")
    assert {file.stat().st_mode & 0o077 for file in Path().glob("s.db*")} == {0}


def with_hook(place, hook):
    if place in ("requires_approval", "digest"):
        return Bank().agent(marks={place: hook})
    given = {Call: hook} if place == "guard" else hook
    return Bank().agent(approve_writes=place == "notify", **{place: given})


@pytest.mark.parametrize(
    "error", [asyncio.CancelledError(), SystemExit(), BaseExceptionGroup("", [SystemExit()])]
)
@pytest.mark.parametrize(
    ("place", "outcome"),
    [
        ("guard", "escalated"),
        ("requires_approval", "pending"),
        ("digest", "done"),
        ("on_event", "done"),
        ("notify", "pending"),
    ],
)
def test_a_stray_exit_from_a_users_function_is_its_failure(monkeypatch, place, outcome, error):
    async def fail(*_):
        raise error

    monkeypatch.setattr("plainloop.runs.notifying.PAUSES", (0,))
    assert with_hook(place, fail).run(orders(call("refund", order="A"))).outcome == outcome


@pytest.mark.parametrize("place", ["guard", "requires_approval", "digest", "on_event", "notify"])
def test_a_task_can_be_cancelled_inside_a_users_function(place):
    async def cancel():
        async def hang(*_):
            if not task.cancelling():
                task.cancel()
                await asyncio.sleep(30)

        task = asyncio.create_task(with_hook(place, hang).arun(orders(call("refund", order="A"))))
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancel())
