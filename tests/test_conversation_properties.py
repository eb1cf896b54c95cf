"""A stateful property test of whole conversations, held to a ledger outside plainloop.

Each seed is one story: users write, staff decide, tools fail, and processes die at any commit.
A failure prints its story, since one with a race may go differently next time.
To search further: STORIES=5000 pytest THIS_FILE
"""

import asyncio
import contextlib
import contextvars
import functools
import os
import random
import urllib.error
from collections import Counter
from types import SimpleNamespace

import pytest
from ledger import Approved, Choice, Ledger
from postgres import postgres_server, postgres_url  # noqa: F401
from provider import check_strictly

from plainloop import (
    Agent,
    Approval,
    Call,
    Context,
    Handoff,
    ModelError,
    ModelInfo,
    Rate,
    Reply,
    RunBusy,
    SetupError,
    StoreError,
    ToolError,
    Wait,
    events,
    tool,
    toolbox,
)
from plainloop.items import pending_item
from plainloop.journal import open_journal
from plainloop.messages import as_openai
from plainloop.runs import cache, resume, service, start
from plainloop.runs.config import Host
from plainloop.runs.load import load_state
from plainloop.runs.resume import Occasion
from plainloop.runs.trace import requests_of

STORIES = int(os.environ.get("STORIES", 120))
STEPS = 14
HANG_SECONDS = 60

MARKS = {
    "pay": {},
    "wire": {"timeout": 0.002},
    "refund": {"requires_approval": True},
    "upgrade": {"requires_approval": lambda arguments, context: Approval("user", "staff")},
    "ship": {"once": ["order"]},
    "shell": {"once": False},
    "reserve": {"repeatable": True},
    "export": {"repeatable": True},
}
# How a write can end, and what that tells its caller.
FAILURES = [
    (lambda: ToolError("No such order."), "declined"),
    (lambda: KeyError("receipt"), "failed"),
    (lambda: urllib.error.HTTPError("", 409, "Conflict", {}, None), "failed"),
    (lambda: urllib.error.HTTPError("", 504, "Gateway Timeout", {}, None), "unknown"),
    (lambda: ExceptionGroup("", [ConnectionResetError()]), "unknown"),
    (asyncio.CancelledError, "unknown"),
]
STORE_WRITES = "append claim post close_mailbox deliver expect postpone discard swap"

actor = contextvars.ContextVar("actor")


class Customer:
    """One user's conversation, and the client that keeps it."""

    def __init__(self, name, style):
        self.name = name
        self.style = style  # "thread", or the form of its history
        self.texts = []
        self.result = None  # the latest that it was given
        self.unanswered = []  # what it has said since
        self.requests = []  # those with a key, each with the ids that it was answered with

    def options(self):
        if self.style == "thread":
            return {"user": self.name, "thread": "t"}
        history = self.texts[-2:] if self.style == "trimmed" else self.texts
        if self.style == "messages" and self.result:
            history = self.result.messages
        return {"user": self.name, "history": [*history, *self.unanswered]}

    def hear(self, goal, result):
        said = {"role": "user", "content": goal}
        if result is None:
            self.unanswered.append(said)
            return
        self.texts += [*self.unanswered, said, {"role": "assistant", "content": str(result)}]
        self.result = result
        self.unanswered = []


class Story:
    """The model, the tools, the people and the luck of one seed."""

    def __init__(self, seed, store):
        self.random = random.Random(seed)
        self.ledger = Ledger()
        self.log = []
        styles = ["thread", "thread", "thread", "messages", "texts", "trimmed"]
        names = ["ann", "bo"][: self.random.randint(1, 2)]
        self.customers = [Customer(name, self.random.choice(styles)) for name in names]
        # A story with few tools has the same ones meet often.
        self.names = self.random.sample([*MARKS, "pay", "look", "ask_user"], 3)
        self.names += self.random.sample(["clerk", "clerk", "transfer_to_billing", "none"], 2)
        self.window = self.random.choice([None, None, None, 4000])
        self.bad_luck = self.random.choice([0.1, 0.3])

        self.tops = {}  # the id of each run's top run
        self.stored = []  # every event
        self.outcomes = {}  # by call id: an attempt, and what it told a process that may yet die
        self.prompts = {}  # by run and seq
        self.cards = {}  # when each item was first listed
        self.jobs = {}  # by key: the first value that was delivered, if any
        self.notified = set()
        self.writes_left = None  # before the process dies
        self.is_racing = False

        self.journal = open_journal(store)
        for name in STORE_WRITES.split():
            setattr(self.journal, name, self.mortal(getattr(self.journal, name)))
        self.restart()

    @property
    def me(self):
        """Return the notes of the step that this task belongs to, since steps may race."""
        return actor.get()

    def chance(self, probability):
        return self.random.random() < probability

    def unique(self, word):
        return f"<{word} {self.ledger.now()}>"

    # The process.

    def restart(self):
        cache.clear()
        self.writes_left = None
        self.outcomes = {}
        tools = [self.write(name, marks) for name, marks in MARKS.items()]
        tools += [tool(self.look, read_only=True), toolbox.ask_user]
        tools += [Agent(name="clerk", tools=tools), Handoff(Agent(name="billing", tools=tools))]
        self.agent = Agent(self, name="shop", tools=tools, store=self.journal, notify=self.notify)

    def mortal(self, write):
        async def write_unless_dead(*arguments, **options):
            if self.writes_left == 0:
                raise StoreError("The process has died.")
            await self.dawdle()
            result = await write(*arguments, **options)
            for event in arguments[0] if write.__name__ == "append" else ():
                self.note(event)
            if write.__name__ == "post" and result and arguments[0].kind == "message":
                # One that races with the run may come just after its last look.
                at = 0 if self.is_racing else self.ledger.now()
                self.ledger.messages.append((arguments[0].run_id, self.me.sending, at))
            if write.__name__ == "deliver" and self.jobs[self.me.delivering[0]] is None:
                self.jobs.update([self.me.delivering])
            if self.writes_left:
                self.writes_left -= 1
            return result

        return write_unless_dead

    async def dawdle(self):
        for _ in range(self.random.choice([0, 1, 5, 30]) if self.is_racing else 0):
            await asyncio.sleep(0)

    def note(self, event):
        """Keep track of which run and call is at work, and of what has outlived the process."""
        ledger = self.ledger
        self.stored.append(event)
        match event:
            case events.Started():
                self.tops[event.run_id] = self.tops.get(event.parent, event.run_id)
                ledger.begun[event.run_id] = ledger.now()
            case events.Requested():
                self.me.requested = event
            case events.CallStarted():
                self.me.started = event
            case events.CallFinished() | events.Asked() if event.call_id in self.outcomes:
                ledger.learn(*self.outcomes.pop(event.call_id))
            case events.Decided(by=str(by)) if self.me.deciding and by == self.me.deciding[0]:
                self.note_decision(*self.me.deciding[1:])
            case events.Ended(outcome="done") if self.tops.get(event.run_id) == event.run_id:
                started = next(e for e in self.events_of(event.run_id, events.Started))
                ledger.answers.append((started.user, ledger.now()))

    def note_decision(self, item, verdict, at):
        if item.kind == "in_doubt":
            self.ledger.decide_doubt(call_id_of(item), verdict)
        if verdict == "approve":
            approved = Approved(item.approver, shown_at=self.cards[item], at=at)
            self.ledger.choices[call_id_of(item)].approvals.append(approved)

    def events_of(self, run_id, kind):
        return [each for each in self.stored if each.run_id == run_id and isinstance(each, kind)]

    async def notify(self, event):
        self.notified.add((event.run_id, event.seq))

    async def attempt(self, what, work):
        """Make one call into plainloop. Return None if it is cancelled or its process dies."""
        if self.chance(self.bad_luck / 2) and not self.is_racing:
            self.writes_left = self.random.randint(0, 14)
        self.log.append(f"{what}; writes left: {self.writes_left}")
        self.me.task = asyncio.ensure_future(work)
        done, _ = await asyncio.wait([self.me.task], timeout=HANG_SECONDS)
        assert done, "it hangs"
        self.me.has_died = self.writes_left == 0
        self.writes_left = None
        if self.me.has_died:
            self.log.append("  the process died")
            self.restart()
        if self.me.task.cancelled() or (self.me.has_died and self.me.task.exception()):
            return None
        self.log.append(f"  {self.me.task.result()!r}")
        return self.me.task.result()

    async def interfere(self, run_id):
        """Let something happen while the run waits for the model or a tool."""
        await self.dawdle()
        if self.chance(self.bad_luck / 3):
            with contextlib.suppress(StoreError):
                await self.tell(run_id)
        if self.chance(self.bad_luck / 8):
            self.log.append("  the task is cancelled")
            self.me.task.cancel()
            await asyncio.sleep(HANG_SECONDS)

    async def tell(self, run_id):
        self.me.sending = self.unique("sent")
        is_accepted = await self.agent.asend(run_id, self.me.sending)
        self.log.append(f"  send {self.me.sending} to {run_id}: {is_accepted}")
        is_posted = any(text == self.me.sending for _, text, _ in self.ledger.messages)
        self.ledger.require(is_accepted == is_posted, "send gave the wrong answer")

    # The tools.

    async def look(self, order: str, amount: int) -> str:
        return f"{order} " * 400

    def write(self, name, marks):
        async def write(order: str, amount: int, context: Context):
            call_id, run_id = self.me.started.call_id, self.tops[self.me.started.run_id]
            key = context.idempotency_key
            arguments = {"order": order, "amount": amount}
            attempt = self.ledger.start(
                call_id, arguments, user=context.user, run_id=run_id, key=key
            )
            self.log.append(f"  {call_id} runs")
            if name != "wire":
                await self.interfere(run_id)
            elif self.chance(self.bad_luck * 2):
                await asyncio.sleep(HANG_SECONDS)
            if self.chance(self.bad_luck * 1.5):
                make_error, outcome = self.random.choice(FAILURES)
                self.log.append(f"  {call_id} raises {make_error()!r}")
                self.outcomes[call_id] = attempt, outcome
                raise make_error()
            if name == "export":
                self.jobs.setdefault(key, None)
                while self.chance(0.3):  # the job is over before anything waits for it
                    await self.give(key)
            self.outcomes[call_id] = attempt, "returned"
            return Wait(key) if name == "export" else "Done."

        return tool(write, name=name, retries=0, **marks)

    async def give(self, key):
        self.me.delivering = key, self.unique("value")
        return await self.agent.adeliver(*self.me.delivering)

    # The model.

    async def prepare(self):
        return ModelInfo("story", (Rate(0, 0),), self.window, max_output=300)

    async def complete(self, request, on_text):
        run_id, at = self.me.requested.run_id, self.ledger.now()
        self.prompts[run_id, self.me.requested.seq] = as_sent(request)
        if self.me.requested.aside:
            return Reply("A summary.")
        self.check_request(run_id, request)
        await self.interfere(self.tops[run_id])
        if self.chance(self.bad_luck / 6):
            self.log.append("  the model fails")
            raise ModelError("No.", blames_prompt=False)
        is_after_calls = request.messages[-1].role == "tool"
        if not self.names or self.chance(0.5 if is_after_calls else 0.15):
            return Reply(self.random.choice(["Done.", self.unique("answer")]))
        calls = [self.choose(request, at) for _ in range(self.random.choice([1, 1, 2, 3]))]
        self.log.append(f"  {run_id} calls {[(c.id, c.name, c.arguments) for c in calls]}")
        return Reply(calls=tuple(calls))

    def choose(self, request, at):
        """Make a call. There are so few that it is often a retry, or a rewording."""
        offered = {spec.name for spec in request.tools}
        names = [*self.names, "withdraw", "transfer_to_shop"]
        name = self.random.choice([each for each in names if each in offered])
        amount = self.random.choice([1, 1, "1", 1.0, 2])
        arguments = {
            "clerk": {"task": "See to it."},
            "transfer_to_billing": {},
            "transfer_to_shop": {},
            "ask_user": {"question": self.unique("question")},
            "withdraw": {"call_id": self.random.choice([*self.ledger.choices, "none"][-6:])},
        }.get(name, {"order": self.random.choice("AAB"), "amount": amount})
        choice = Choice(f"c{self.ledger.now()}", name, at)
        self.ledger.choices[choice.id] = choice
        return Call(name, arguments, choice.id)

    def check_request(self, run_id, request):
        try:
            check_strictly({"messages": list(map(as_openai, request.messages))})
        except AssertionError as error:
            self.ledger.faults.append(f"an invalid request: {error}")
        heard = [message.text for message in request.messages if message.source == "sent"]
        sent = [text for to, text, at in self.ledger.messages if to == run_id and at]
        self.ledger.require(len(set(heard)) == len(heard), f"a message came twice: {heard}")
        self.ledger.require([each for each in heard if each in sent] == sent, f"unheard: {sent}")

    # What people and programs do.

    async def write_a_message(self, customer=None):
        customer = customer or self.random.choice(self.customers)
        goal = self.random.choice(["Hello?", self.unique("goal")])
        options = customer.options()
        # After a crash, nothing but a key can tie a first message's history to its run.
        is_tied = customer.style == "thread" or (customer.result and customer.result.answer)
        if not is_tied or self.chance(0.4):
            options["key"] = self.unique("key")
        what = f"{customer.name} ({customer.style}) says {goal} with {options.get('key')}"
        result = await self.attempt(what, self.agent.arun(goal, **options))
        while not result and self.me.has_died and "key" in options:
            result = await self.attempt("the client retries", self.agent.arun(goal, **options))
        customer.hear(goal, result)
        if result and "key" in options:
            customer.requests.append((goal, options, result.id))

    async def submit(self):
        customer = self.random.choice(self.customers)
        if customer.style == "thread":
            work = self.agent.asubmit(self.unique("goal"), **customer.options())
            run_id = await self.attempt(f"{customer.name} submits", work)
            if run_id and self.chance(0.3):
                await self.attempt("send", self.tell(run_id))

    async def work_off_the_queue(self):
        while queued := [run for run in await self.journal.running() if await self.is_job(run)]:
            work = resume.continue_run(self.agent, queued[0].id, Host(), Occasion(unasked=True))
            with contextlib.suppress(RunBusy):  # it has cleared the way, and comes up again
                await self.attempt(f"a worker takes up {queued[0].id}", work)
            assert len(self.log) < 2000, "a job is stuck"

    async def is_job(self, run):
        return (await load_state(self.journal, run.id)).submitted

    async def repeat_a_request(self):
        if requests := self.random.choice(self.customers).requests:
            goal, options, run_id = self.random.choice(requests)
            before = len(await self.agent.aruns())
            result = await self.attempt(f"repeat {goal}", self.agent.arun(goal, **options))
            assert not result or result.id == run_id
            assert len(await self.agent.aruns()) == before

    async def decide(self):
        if not (items := await self.agent.apending()):
            return
        item = self.random.choice(items)
        self.cards.setdefault(item, self.ledger.now())
        verdicts = {
            "approval": ["approve", "approve", "approve", "deny"],
            "in_doubt": ["approve", "results", "deny"],
        }.get(item.kind, ["results", "deny"])
        await self.decide_on(item, self.random.choice(verdicts))

    async def decide_on(self, item, verdict):
        by = self.unique("person")
        self.me.deciding = by, item, verdict, self.ledger.now()
        decision = {verdict: {item: None if verdict == "approve" else "So be it."}}
        what = f"{verdict} {item.kind} {item.id} of {item.run_id} for {item.approver}"
        result = await self.attempt(what, self.agent.aresume(item.run_id, by=by, **decision))
        if result:
            assert item not in await self.agent.apending(), "a decision was not taken"
        if self.is_racing:  # the other's decision may have come first
            return
        if result and verdict == "approve" and result.outcome == "done" and not result.pending:
            self.check_it_was_carried_out(call_id_of(item), by)

    def check_it_was_carried_out(self, call_id, by):
        decided = next(n for n, each in enumerate(self.stored) if getattr(each, "by", "") == by)
        ends = [each for each in self.stored[decided:] if isinstance(each, events.CallFinished)]
        assert call_id in {each.call_id for each in ends}, "an approval has done nothing"

    async def click_late(self):
        still_open = await self.agent.apending()
        if closed := [item for item in self.cards if item not in still_open]:
            item = self.random.choice(closed)
            # The ledger is not told, and so takes whatever this starts for unapproved.
            with contextlib.suppress(SetupError):  # it was withdrawn
                what = f"click late on {item.id} of {item.run_id}"
                await self.attempt(what, self.agent.aresume(item.run_id, approve=item))

    async def send(self):
        if runs := await self.agent.aruns(limit=3):
            await self.attempt("send", self.tell(self.random.choice(runs).id))

    async def deliver(self):
        if self.jobs:
            key = self.random.choice(list(self.jobs)[-3:])
            await self.attempt(f"deliver to {key}", self.give(key))

    async def cancel(self):
        if runs := await self.agent.aruns(limit=3):
            run_id = self.random.choice(runs).id
            await self.attempt(f"cancel {run_id}", self.agent.acancel(run_id))

    async def resume(self):
        if runs := await self.agent.aruns():
            run_id = self.random.choice(runs).id
            await self.attempt(f"resume {run_id}", self.agent.aresume(run_id))

    async def work_off_due_mail(self):
        for mail in await self.journal.due("shop", "", 100):
            work = service.act_on_due_mail(self.agent, mail, Host())
            await self.attempt(f"a worker takes up {mail.kind} of {mail.run_id}", work)

    async def deploy(self):
        self.restart()

    async def race(self):
        """Have several things happen at once. Whoever comes too late is told so."""
        steps = [self.send, self.cancel]
        # Only a thread makes the runs of a conversation take turns.
        if all(customer.style == "thread" for customer in self.customers):
            steps += [self.decide, self.decide, self.deliver, self.resume]
        for customer in self.customers:
            write = functools.partial(self.write_a_message, customer)
            steps += [write] * (2 if customer.style == "thread" else 1)
        self.log.append("a race begins")
        self.is_racing = True
        racers = map(self.take, self.random.sample(steps, 3))
        for error in await asyncio.gather(*racers, return_exceptions=True):
            if error and not isinstance(error, RunBusy | SetupError):
                raise error
        self.is_racing = False
        self.log.append("the race is over")

    async def take(self, step):
        actor.set(SimpleNamespace(deciding=None))
        await step()

    async def tell_it(self):
        steps = [self.write_a_message] * 6 + [self.decide] * 6 + [self.send, self.deliver] * 2
        steps += [self.repeat_a_request, self.click_late, self.cancel, self.resume]
        steps += [self.work_off_due_mail, self.deploy]
        steps += [self.random.choice([self.race, self.submit])] * 2  # nothing races with a worker
        for step in [self.write_a_message, *self.random.choices(steps, k=STEPS)]:
            await self.take(step)
            await self.take(self.work_off_the_queue)
            await self.check_items()
        await self.take(self.wind_up)
        await self.check_prompts()
        await self.check_mail()

    async def wind_up(self):
        """Have the luck turn, and see that everything which is open can be brought to an end."""
        self.bad_luck = 0
        self.names = []
        await self.work_off_due_mail()
        await self.check_deliveries_have_arrived()
        for _ in range(100):
            await self.work_off_the_queue()
            await self.check_items()
            if not (items := await self.agent.apending()):
                break
            await self.decide_on(items[0], "deny")
        assert not items
        for run in await self.agent.aruns():
            await self.attempt(f"resume {run.id}", self.agent.aresume(run.id))
        for customer in self.customers:
            await self.write_a_message(customer)
            assert customer.result.outcome == "done", "the conversation has died"
        await self.check_items()

    # The invariants, other than the ledger's.

    async def check_items(self):
        assert not self.ledger.faults
        listed = await self.agent.apending()
        for item in listed:
            self.cards.setdefault(item, self.ledger.now())
        doubts = {call_id_of(item) for item in listed if item.kind == "in_doubt"}
        assert {each.choice.id for each in self.ledger.unknown()} <= doubts, "a doubt is unlisted"

        folded = []
        for run in await self.agent.aruns():
            state = await load_state(self.journal, run.id)
            assert run.outcome == (state.ended.outcome if state.ended else "running")
            folded += filter(None, [pending_item(state, *each) for each in state.walk()])
            if run.outcome == "pending":
                assert any(item.run_id == run.id for item in listed), "it waits for nothing"
        assert Counter(map(card, listed)) == Counter(map(card, folded)), "the index is wrong"

    async def check_prompts(self):
        cache.clear()
        rebuilt = {}
        for run_id in self.tops:
            for sent in await requests_of(self.journal, run_id):
                rebuilt[run_id, sent.intent.seq] = as_sent(sent.request())
        for place, prompt in self.prompts.items():
            assert rebuilt[place] == prompt, f"the prompt at {place} cannot be rebuilt"

    async def check_deliveries_have_arrived(self):
        waiting = {call_id_of(item) for item in await self.agent.apending(kind="event")}
        for attempt in self.ledger.attempts:
            assert not (attempt.choice.id in waiting and self.jobs[attempt.key]), "a lost delivery"

    async def check_mail(self):
        said = {m.text for _, messages, _ in self.prompts.values() for m in messages}
        for run_id, text, _ in self.ledger.messages:
            assert any(text in each for each in said), f"{text} for {run_id} was never seen"
        results = [each.value for each in self.stored if isinstance(each, events.CallFinished)]
        values = Counter(each for each in results if each.startswith("<value"))
        assert values <= Counter(self.jobs.values()), "a delivery was applied twice"
        for event in self.stored:
            if isinstance(event, events.Asked) and (event.run_id, event.seq) not in self.notified:
                # A process died while it had the lease on this one.
                outbox = [mail.body for mail in await self.journal.mail(event.top_run_id)]
                assert f"{event.run_id} {event.seq}" in outbox, "nobody is told of an item"


def call_id_of(item):
    return item.id.rpartition("/")[2].partition("@")[0]


def card(item):
    return item.run_id, item.id, item.kind, item.approver, str(item), item.user, item.thread


def as_sent(request):
    return request.instructions, list(request.messages), request.tools


def check_story(seed, store):
    async def main():
        story = Story(seed, store)
        try:
            await story.tell_it()
        except BaseException:
            print(*story.log, sep="\n")
            raise
        finally:
            await story.agent.aclose()

    asyncio.run(main())


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(start, "JOIN_POLL_SECONDS", 0.002)
    monkeypatch.setattr(resume, "WORKER_PATIENCE_SECONDS", 0)


@pytest.mark.parametrize("seed", range(STORIES))
def test_nothing_happens_twice_and_nothing_is_lost(seed):
    check_story(seed, ":memory:")


@pytest.mark.parametrize("seed", range(STORIES // 40))
def test_the_same_holds_on_postgresql(seed, postgres_url):  # noqa: F811
    check_story(-1 - seed, postgres_url)
