"""Real processes that do the same thing at the same moment, on SQLite and on PostgreSQL."""

import pytest
import racers
from processes import race
from racers import ROUNDS, ledger
from stores import *  # noqa: F403

pytestmark = pytest.mark.usefixtures("either_store")

EACH_ORDER = [str(number) for number in range(ROUNDS)]


def test_once_pays_once_and_holds_the_other_calls():
    outcomes = race(racers.pay_once, 3)
    assert ledger() == EACH_ORDER
    for round_ in zip(*outcomes, strict=True):
        assert sorted(round_) == ["done", "pending", "pending"]


def test_a_key_starts_one_run_and_everyone_gets_its_answer():
    first, *others = race(racers.repeat_a_key, 3)
    assert ledger() == EACH_ORDER
    assert others == [first, first]
    assert [answer for _, answer in first] == ["Done."] * ROUNDS


def test_of_deliveries_that_race_with_their_wait_one_is_applied():
    race(racers.wait_or_deliver, 3)
    with racers.shop() as agent:
        results = [agent.result(run.id) for run in agent.runs()]
    assert [result.outcome for result in results] == ["done"] * ROUNDS
    assert {result.actions[0].result for result in results} <= {"from 1", "from 2"}
    assert ledger() == EACH_ORDER


def test_send_says_truly_whether_a_run_that_is_ending_sees_the_message():
    _, first, second = race(racers.end_or_send, 3)
    prompts = [line.split() for line in ledger()]
    for text, is_accepted in (first | second).items():
        assert max(prompt.count(text) for prompt in prompts) == is_accepted


def test_a_thread_takes_its_messages_in_the_order_sent():
    race(racers.write_in_order, 3)
    assert ledger() == [" ".join(map(str, range(count + 1))) for count in range(12)]


def test_a_quota_is_a_ceiling_and_can_be_used_up():
    reasons = [reason for each in race(racers.spend, 3) for reason in each]
    assert len(ledger()) == reasons.count(None) == 10
    assert set(reasons) == {None, "quota"}
