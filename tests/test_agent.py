import asyncio
import contextvars
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from provider import call
from pydantic import BaseModel

from plainloop import (
    Action,
    Agent,
    Context,
    Instructions,
    ModelInfo,
    Reply,
    SetupError,
    TextDelta,
    UnknownRun,
    tool,
)
from plainloop.events import CallFinished, Replied
from plainloop.testing import ScriptedModel
from plainloop.testing import call as ask


def test_a_run_calls_a_tool_and_answers(shop, provider, go):
    provider.say(call("lookup", order_id="A"), "It costs 149.")
    result = go(shop.agent())

    assert (result.outcome, result.answer, str(result)) == ("done", *["It costs 149."] * 2)
    assert result.actions == [Action("lookup", {"order_id": "A"}, shop.lookup("A"), True)]
    assert (result.steps, result.reason, result.pending, result.estimated) == (2, None, [], False)
    usage = result.usage
    assert result.cost_cents == pytest.approx((usage.input_tokens + 4 * usage.output_tokens) / 1e4)


def test_the_journal_is_on_by_default_and_can_be_read_back(shop, provider):
    provider.say(call("lookup", order_id="A"), "149.")
    result = shop.agent().run("How much?", user="u1")

    reader = Agent()
    assert reader.result(result.id) == result
    assert [type(event).__name__ for event in reader.events(result.id)] == [
        *("Started", "Configured", "Goal", "ModelChosen", "Requested", "Replied"),
        *("CallStarted", "CallFinished", "Requested", "Replied", "Ended"),
    ]
    timed = [e for e in reader.events(result.id) if isinstance(e, Replied | CallFinished)]
    assert all(event.seconds > 0 for event in timed)
    [record] = reader.runs(user="u1", outcome="done")
    assert (record.id, record.goal, record.steps) == (result.id, "How much?", 2)
    assert reader.runs(user="u2") == []


def test_a_stream_is_the_journal_with_text_between(shop, provider):
    provider.say(call("lookup", order_id="A"), "A rather long answer, in pieces.")
    agent = shop.agent()
    events = list(agent.stream("Go"))

    pieces = [event.text for event in events if isinstance(event, TextDelta)]
    assert len(pieces) > 1
    assert "".join(pieces) == events[-1].result.answer
    stored = [event for event in events if not isinstance(event, TextDelta)]
    assert stored == agent.events(events[0].run_id)


def test_async_and_blocking_calls_mix_as_in_a_notebook(provider):
    provider.say(lambda _: "Hi.")
    agent = Agent(provider.model())

    async def cell():
        streamed = [event async for event in agent.astream("Go")][-1].result
        return [agent.run("Go"), agent.run("Go"), await agent.arun("Go"), streamed]

    assert [r.answer for _ in range(2) for r in asyncio.run(cell())] == ["Hi."] * 8


def test_a_tool_may_make_a_blocking_call_of_its_own():
    inner = Agent(ScriptedModel(["inner"]))

    async def consult() -> str:
        return inner.run("Go").answer

    result = Agent(ScriptedModel([ask("consult"), "outer"]), tools=[consult]).run("Go")
    assert result.actions[0].result == "inner"


def test_one_agent_serves_many_threads_each_with_its_own_context_variables(provider):
    tenant = contextvars.ContextVar("tenant")
    whoami = tool(name="whoami", read_only=True)(lambda: tenant.get("none"))
    twice = [call("whoami"), call("whoami")]
    provider.say(lambda request: "OK" if request["messages"][-1]["role"] == "tool" else twice)
    agent = Agent(provider.model(), tools=[whoami])

    def work(name):
        tenant.set(name)
        return [action.result for action in agent.run("Go").actions]

    names = [f"t{n}" for n in range(16)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, names)) == [[name, name] for name in names]


def test_the_model_can_give_up(shop, provider, caplog):
    provider.say(call("lookup", order_id="A"), call("escalate", reason="No receipt."), "Found it.")
    agent = shop.agent()
    with caplog.at_level(logging.WARNING):
        result = agent.run("Refund A")

    assert (result.outcome, result.reason, result.answer) == ("escalated", "asked", None)
    for part in ("Refund A", 'lookup(order_id="A")', "149", "Changed: nothing", "No receipt."):
        assert part in result.summary
        assert part not in str(result)
    assert caplog.messages == [result.summary]
    assert agent.resume(result.id).answer == "Found it."


def test_the_notice_for_a_customer_is_in_their_language():
    result = Agent(ScriptedModel([ask("escalate")])).run("请帮我退款")
    assert str(result) == "抱歉，此事未能完成，需要转人工处理。"


def system_prompt(**options):
    model = ScriptedModel(["OK"])
    Agent(model, **options).run("Go", user="u1")
    return model.requests[0].instructions


def test_instructions_have_three_parts():
    default = Instructions()
    rest = f"\n\n{default.rules}\n\n{default.red_lines}"
    assert system_prompt() == default.role + rest
    assert system_prompt(instructions="Be a clerk.") == "Be a clerk." + rest
    assert system_prompt(instructions=Instructions("A", "B", "C")) == "A\n\nB\n\nC"
    assert system_prompt(instructions=Instructions.only("All.")) == "All."
    assert system_prompt(instructions=lambda context: context.user) == "u1" + rest


def test_tools_and_deps_vary_by_user_and_deps_are_never_stored(provider):
    @tool(requires_approval=True)
    def pay(context: Context, amount: int) -> bool:
        return context.deps == "secret-of-boss"

    agent = Agent(
        provider.model(),
        tools=lambda context: [pay] if context.user == "boss" else [],
        deps=lambda user: f"secret-of-{user}",
    )
    provider.say(call("pay", amount=1), "No.", call("pay", amount=1), "Paid.")
    assert agent.run("Pay", user="guest").actions == []
    result = agent.run("Pay", user="boss")
    assert list(provider.requests[-1]["tools"][0]["function"]["parameters"]["properties"]) == [
        "amount"
    ]

    with pytest.raises(SetupError, match="had deps"):
        Agent(provider.model(), tools=[pay]).resume(result.id, approve=result.pending)
    assert agent.resume(result.id, approve=result.pending).actions[0].result is True
    agent.close()
    assert b"secret-of" not in Path(".plainloop/store.db").read_bytes()


def test_any_object_with_two_methods_is_a_model():
    class Echo:
        async def prepare(self):
            return ModelInfo("echo")

        async def complete(self, request, on_text):
            return Reply(request.messages[-1].text)

    *events, last = Agent(Echo()).stream("Hello")
    assert (last.result.answer, last.result.cost_cents) == ("Hello", None)
    assert [event.text for event in events if isinstance(event, TextDelta)] == ["Hello"]


def test_a_model_that_raises_ends_in_a_result():
    result = Agent(ScriptedModel([KeyError("oops")])).run("Go")
    assert result.reason == "model_error"
    assert "KeyError" in result.summary


class Invoice(BaseModel):
    total: int


def test_a_typed_answer_is_corrected_a_bounded_number_of_times():
    model = ScriptedModel(["About 5.", '{"total": "many"}', '```json\n{"total": 5}\n```'])
    agent = Agent(model, output=Invoice)
    result = agent.run("Total?")
    assert result.answer == agent.result(result.id).answer == Invoice(total=5)
    assert "total" in model.requests[2].messages[-1].text
    assert result.to_dict()["answer"] == {"total": 5}

    result = Agent(ScriptedModel(["No."] * 9), output=list[int]).run("Go")
    assert (result.reason, result.steps) == ("model_error", 4)


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda: Agent().run("Go"), "PLAINLOOP_MODEL"),
        (lambda: Agent("deepseek:deepseek-flash").run("Go"), "DEEPSEEK_API_KEY"),
        (lambda: Agent("gpt-5"), "provider:model"),
        (lambda: Agent(tools=[ask, ask]), "Two tools are named 'call'"),
        (lambda: Agent(tools=["search"]), "not a tool"),
        (lambda: Agent(tools=ask), "must be a list"),
        (lambda: Agent().replace(max_steps=1), "build a new Agent"),
        (lambda: Agent().replace(modle="local"), "takes model, .*for modle"),
        (lambda: Agent(max_step=3), "max_steps"),
        (lambda: Agent(max_cost_cents=-1), "zero or more"),
        (lambda: Agent(ScriptedModel([])).run("  "), "goal is empty"),
        (lambda: Agent(ScriptedModel([])).run("Go", user=7), "strings"),
    ],
)
def test_a_mistake_in_set_up_names_the_remedy_and_stores_nothing(mistake, remedy):
    with pytest.raises(SetupError, match=remedy):
        mistake()
    assert not Path(".plainloop").exists()


@pytest.mark.parametrize("method", ["result", "resume", "events", "cancel"])
def test_an_unknown_run(method):
    with pytest.raises(UnknownRun, match="plainloop runs"):
        getattr(Agent(), method)("nope")
    assert not Path(".plainloop").exists()


def python(script, *arguments):
    command = [sys.executable, "-X", "dev", "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_building_an_agent_imports_no_heavy_part_and_touches_no_disk():
    done = python(
        "import sys, plainloop\n"
        "def f(a: int, b: list[str] | None = None): 'Do it.'\n"
        "plainloop.Agent('openai:gpt-5', tools=[f]); plainloop.Agent('local')\n"
        "heavy = 'pydantic_core genai_prices numpy xllamacpp mcp starlette asyncpg'.split()\n"
        "print([name for name in heavy if name in sys.modules])"
    )
    assert (done.stdout, done.stderr, list(Path().iterdir())) == ("[]\n", "", [])


def test_a_script_that_closes_nothing_exits_cleanly(provider):
    provider.say(lambda _: "A long enough answer.")
    done = python(
        "import asyncio, sys, plainloop\n"
        "agent = plainloop.Agent(plainloop.Model('m', base_url=sys.argv[1]))\n"
        "print(agent.run('Go'), asyncio.run(agent.arun('Go')))\n"
        "loop = asyncio.new_event_loop(); loop.run_until_complete(agent.arun('Go'))\n",
        provider.url,
    )
    assert (done.returncode, done.stdout.count("answer")) == (0, 2)
    assert "nclosed client" not in done.stderr
    assert "Traceback" not in done.stderr.replace("ResourceWarning: Enable tracemalloc", "")
