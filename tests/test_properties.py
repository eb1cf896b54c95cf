"""Seeded searches for a counter-example."""

import asyncio
import contextlib
import json

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from provider import Provider, Raw, Say, call, delta, error, prompt_tokens, sse

from plainloop import Agent, Call, Context, SetupError, Tool, Transient, tool
from plainloop._util.aio import block_on
from plainloop._util.json_repair import parse_json
from plainloop._util.sse import EventParser
from plainloop.prompt import Conversation
from plainloop.runs.load import load_state, read_with_thread
from plainloop.state import CallState, LoopDetector, Setbacks, State, fold
from plainloop.testing import ScriptedModel

text = st.text(st.sampled_from("a好'\"\\{}[],: \n`") | st.characters(codec="utf-8"), max_size=8)
scalars = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | text
values = st.recursive(
    scalars, lambda v: st.lists(v, max_size=3) | st.dictionaries(text, v, max_size=3)
)
arguments = st.dictionaries(text, values, max_size=4)
spellings = st.sampled_from(
    [
        json.dumps,
        lambda value: json.dumps(value, ensure_ascii=False, indent=1),
        lambda value: f"```json\n{json.dumps(value)}\n```",
        lambda value: json.dumps(value)[:-1] + (",}" if value else "}"),
        lambda value: json.dumps(json.dumps(value)),
    ]
)


@given(arguments, spellings)
@settings(max_examples=40)
def test_no_proper_prefix_of_valid_arguments_ever_runs(value, spell):

    whole, ran = spell(value), []
    calls = [Call("take", unparsed=whole[:end]) for end in range(len(whole) + 1)]
    take = Tool("take", "", {"additionalProperties": True}, lambda **given: ran.append(given))
    Agent(ScriptedModel([calls, "OK"]), tools=[take], store=":memory:").run("Go")
    assert ran == [value]


@given(st.dictionaries(st.text("ab'\", ", max_size=5), st.text("ab'\",}\\ True") | st.booleans()))
def test_pythons_spelling_is_repaired_without_changing_a_value(value):
    assert parse_json(repr(value)) == value


@given(st.lists(st.text("a好😀 :", min_size=1)), st.sampled_from(["\n", "\r\n", "\r"]), st.data())
def test_a_stream_reads_the_same_wherever_it_is_cut(payloads, newline, data):
    stream = "".join(f": ping\nevent: x\ndata: {p}\ndata:{p.strip()}\n\n" for p in payloads)
    raw = ("\ufeff" + stream.replace("\n", newline)).encode()
    cuts = sorted(data.draw(st.lists(st.integers(0, len(raw)))))
    parser = EventParser()
    pieces = (raw[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))
    events = [event.decode() for piece in pieces for event in parser.feed(piece)]
    assert events == [f"{p}\n{p.strip()}" for p in payloads]


ids = st.sampled_from(["call_0", "call_1", "", None])
names = st.sampled_from(
    ["read", "browse", "write", "gated", "gated", "flaky", "hang", "nope", "escalate"]
)
texts = st.sampled_from(
    ['{"n": 1}', '{"n": 2}', '{"n": 3,}', '{"n": 4000}', '{"n": 1', '{"n": "x"}', ""]
)
calls = st.lists(
    st.builds(lambda n, a, i: call(n, a, id=i), names, texts, ids), min_size=1, max_size=3
)
faults = st.sampled_from(
    [
        error(500, "Oops", {"Retry-After": "0"}),
        error(400, "Too long", code="context_length_exceeded"),
        error(401, "Who?"),
        sse(delta(content="Ha"), drop=True),
        Raw([b"{"]),
    ]
)
finishes = st.sampled_from([None, None, None, "length"])
usages = st.sampled_from([True, True, None])
replies = st.builds(
    Say, st.sampled_from([None, "", "An answer."]), calls | st.just([]), finishes, usages
)
scripts = st.lists(st.one_of(st.builds(Say, calls=calls), replies, replies, faults), max_size=6)
budgets = st.fixed_dictionaries(
    {},
    optional={
        "max_steps": st.integers(1, 6),
        "max_cost_cents": st.floats(0.1, 6),
        "max_tokens": st.integers(1000, 20_000),
    },
)


class Runs(RuleBasedStateMachine):
    """Random replies, faults, decisions and resumes, on one thread of one agent."""

    @initialize(window=st.sampled_from([None, 3000]), stream=st.booleans())
    def build(self, window, stream):
        self.provider, self.stream, self.result = Provider(), stream, None
        self.old_questions, self.allowed, self.ran, self.seen = [], [], [], []

        def note(name, n, context):
            self.ran.append((name, n, context.idempotency_key))
            return "好" * n

        def make(name, **marks):
            def run(n: int, context: Context):
                if name == "flaky":
                    raise Transient
                return note(name, n, context)

            return tool(run, name=name, retries=0, **marks)

        async def hang(n: int, context: Context):
            note("hang", n, context)
            await asyncio.sleep(60)

        tools = [make("read", read_only=True), make("browse", read_only=True, untrusted=True)]
        tools += [make("write"), make("flaky"), make("gated", requires_approval=True)]
        model = self.provider.model(context_window=window, max_output=2000, retries=0)
        self.agent = Agent(model, tools=[*tools, tool(hang, timeout=0.001)], store=":memory:")

    def teardown(self):
        self.provider.close()

    def work(self, script, method, subject, **options):
        self.provider.script[:] = [*script, lambda _: "The end."]
        if self.stream:
            method = {"run": "stream", "resume": "stream_resume"}[method]
        result = getattr(self.agent, method)(subject, **options)
        self.result = list(result)[-1].result if self.stream else result
        self.old_questions += self.result.pending

    @rule(script=scripts, budget=budgets)
    def send_a_message(self, script, budget):
        self.first_request, self.ceiling = (
            len(self.provider.requests),
            self.agent.budget.replace(**budget),
        )
        self.work(script, "run", "Go on.", thread="t", **budget)

    @precondition(lambda self: self.result and self.result.pending)
    @rule(
        script=scripts,
        data=st.data(),
        verdict=st.sampled_from(["approve", "approve", "deny", "correct"]),
    )
    def decide(self, script, data, verdict):
        pending = data.draw(st.sampled_from(self.result.pending))
        decision = {"approve": {pending: {"n": 9}}} if verdict == "correct" else {verdict: pending}
        if verdict != "deny":
            self.allowed.append(
                (pending.name, 9 if verdict == "correct" else pending.arguments["n"])
            )
        self.work(script, "resume", self.result.id, **decision)

    @precondition(lambda self: self.result and self.closed_questions())
    @rule(data=st.data())
    def click_late(self, data):
        late = data.draw(st.sampled_from(self.closed_questions()))
        before = self.agent.events(late.run_id)
        with contextlib.suppress(SetupError):  # it was withdrawn
            self.agent.resume(late.run_id, approve=late)
        assert self.agent.events(late.run_id) == before

    def closed_questions(self):
        still_open = self.agent.pending()
        return [each for each in self.old_questions if each not in still_open]

    @precondition(lambda self: self.result and self.result.outcome == "escalated")
    @rule(script=scripts)
    def give_more_budget(self, script):
        more = {
            name: getattr(self.ceiling, name) * 2
            for name in ("max_steps", "max_cost_cents", "max_tokens")
        }
        self.ceiling = self.ceiling.replace(**more)
        self.work(script, "resume", self.result.id, **more)

    @precondition(lambda self: self.result)
    @rule()
    def cancel(self):
        self.result = self.agent.cancel(self.result.id)

    @invariant()
    def every_request_is_valid(self):
        assert not self.provider.complaints

    @invariant()
    def no_ceiling_is_passed(self):
        if result := self.result:
            assert result.steps <= self.ceiling.max_steps
            assert result.cost_cents <= self.ceiling.max_cost_cents + 1e-9
            assert result.usage.total_tokens <= self.ceiling.max_tokens
            for request in self.provider.requests[self.first_request :]:
                assert prompt_tokens(request) + request["max_tokens"] <= self.ceiling.max_tokens

    @invariant()
    def no_gated_call_runs_unapproved(self):
        allowed, distrust, keys = list(self.allowed), False, set()
        for name, n, key in self.ran:
            if name == "gated" or (name in ("write", "hang") and (distrust or key in keys)):
                allowed.remove((name, n))
            distrust |= name == "browse"
            keys.add(key)

    @invariant()
    def the_fold_of_the_journal_is_the_live_state_and_the_kept_one(self):
        if result := self.result:
            folded = fold(block_on(read_with_thread(self.agent.journal, result.id)))
            kept = block_on(load_state(self.agent.journal, result.id))
            assert as_data(folded) == as_data(result._state) == as_data(kept)
            assert self.agent.result(result.id) == result
        for earlier, data in self.seen:  # going on with a run leaves its old results as they were
            assert as_data(earlier._state) == data
        self.seen += [(result, as_data(result._state))] if result else []


def as_data(part):
    if isinstance(part, dict):
        return {k: as_data(v) for k, v in part.items() if k not in ("cache", "characters")}
    if isinstance(part, list | set):
        return type(part)(map(as_data, part))
    if isinstance(part, CallState | Setbacks):
        return msgspec.structs.astuple(part)
    return as_data(vars(part)) if isinstance(part, State | Conversation | LoopDetector) else part


TestRuns = Runs.TestCase
TestRuns.settings = settings(max_examples=60, stateful_step_count=12)
