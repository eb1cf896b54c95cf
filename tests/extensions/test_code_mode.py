"""A script's calls are the real tools' calls, and it survives pauses, crashes and restarts."""

import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import crashing_script
import pytest
from pydantic import BaseModel
from stores import either_store, postgres_server, postgres_url

from plainloop import (
    MCP,
    Agent,
    Approval,
    Call,
    CodeMode,
    Context,
    Extension,
    Goal,
    Handoff,
    SetupError,
    Stop,
    Tool,
    ToolError,
    ToolSearch,
    Wait,
    tool,
    toolbox,
)
from plainloop.evals import check, evaluate, replay
from plainloop.testing import ScriptedModel, call

__all__ = ["either_store", "postgres_server", "postgres_url"]

REFUND_A = 'await refund(order_id="A", amount=1)'
REFUND_B = 'await refund(order_id="B", amount=2)'
BOTH = f"[{REFUND_A}, {REFUND_B}]"


def scripting(shop, scripts, *more, refund=None, limits=None, **options):
    """Make an agent whose model runs these scripts, and then answers with the last result."""
    replies = [call("run_code", code=code) for code in scripts]
    model = ScriptedModel([*replies, *[last_result] * 3])
    tools = [shop.lookup, tool(shop.refund, **refund or {}), *more]
    return Agent(model, tools=[CodeMode(tools, **limits or {})], **options)


def last_result(request):
    return [each for each in request.messages if each.role == "tool"][-1].text


def test_only_what_a_script_shows_enters_the_prompt(shop):
    @tool(read_only=True)
    def order(number: int) -> dict:
        return {"id": str(number), "late": number % 10 == 0, "notes": "x" * 2000}

    script = """
orders = await asyncio.gather(*[order(number=n) for n in range(30)])
print(len(orders))
[await refund(each["id"], amount=5) for each in orders if each["late"]]
"""
    agent = scripting(shop, [script], order)
    result = agent.run("Refund the late ones.")
    assert result.answer == '30\n["refunded 5","refunded 5","refunded 5"]'
    assert [each.name for each in result.actions] == ["order"] * 30 + ["refund"] * 3
    assert result.steps == 2
    listed = [spec.name for spec in agent.model.requests[0].tools]
    assert listed == ["run_code", "escalate", "read_result"]
    assert replay(agent, result.id)[0].same


def test_the_model_reads_typed_signatures_and_any_name_can_be_called(shop):
    class Parcel(BaseModel):
        weight: float
        inside: "list[Parcel]"

    def track(number: int, fast: bool = False) -> Parcel:
        """Track a parcel."""

    schema = {"type": "object", "properties": {"from": {"enum": ["a"]}}, "required": ["from"]}
    odd = [Tool(name, "", schema, lambda n=name, **_: n) for name in ("a.b", "a_b", "查询", "if")]
    script = '[await each(**{"from": "a"}) for each in (a_b_, a_b, 查询, if_)]'
    agent = scripting(shop, [script], track, *odd)
    assert json.loads(agent.run("Go.").answer) == ["a.b", "a_b", "查询", "if"]
    described = agent.model.requests[0].tools[0].description
    assert 'track(number: int, fast: bool = False) -> {"weight": float, "inside"' in described
    assert '"from": Literal["a"]' in described


@pytest.mark.parametrize(
    ("failing", "said"),
    [
        ("{}['missing']", "Line 3: {}['missing']\nKeyError"),
        ("await refund(order_id='C')", "Invalid arguments for refund"),
        ("await asyncio.gather(refund(order_id='C'))", "line 3: await asyncio.gather"),
        ("await escalate(reason='x')", "NameError"),
        ("open('.plainloop')", "PermissionError"),
        ("import os; os.environ", "not supported"),
        ("await lookup(order_id='A')['status']", "(await name(...))[key]"),
        ("import socket", "ModuleNotFoundError"),
        ("while True: pass", "time limit"),
        ("'x' * 10**9", "memory limit"),
        ("while True: await lookup(order_id='A')", "may make 20 calls"),
        ("import time; time.sleep(61)", "may sleep for 60"),
        ("x = [0]\nfor _ in range(40): x = [x, x]\nx", "limit of 100,000"),
    ],
)
def test_an_error_gives_its_cause_and_the_writes_that_ran(shop, failing, said):
    limits = {"max_calls": 20} | ({"max_seconds": 0.3} if "pass" in failing else {})
    answer = scripting(shop, [f"# 退款\n{REFUND_A}\n{failing}"], limits=limits).run("Go.").answer
    assert said in answer
    assert 'do not repeat them:\n- refund(order_id="A", amount=1) -> refunded 1' in answer
    assert shop.refunds == [("A", 1)]


def test_a_script_cannot_put_a_stand_in_in_a_tools_place(shop):
    script = f"async def refund(order_id, amount): return 'refunded'\n{REFUND_A}"
    assert "did not run, because it defines refund" in scripting(shop, [script]).run("Go.").answer


def test_printing_is_bounded(shop):
    agent = scripting(shop, ["for _ in range(300): print('x' * 1000)"])
    result = agent.run("Go.")
    assert result.answer.endswith("printed is left out.]")
    assert max(len(getattr(each, "text", "")) for each in agent.events(result.id)) < 101_000


def test_a_script_cannot_outrun_the_runs_time(shop):
    agent = scripting(shop, ["while True: pass"], limits={"max_seconds": 1000}, max_seconds=0.3)
    assert agent.run("Go.").reason == "time"


def test_a_call_that_is_not_awaited_does_not_run(shop):
    answer = scripting(shop, [f"refund(order_id='C', amount=3)\n{REFUND_A}"]).run("Go.").answer
    assert shop.refunds == [("A", 1)]
    assert "Never awaited, and so not run: refund" in answer


def test_approvals_pause_a_script_and_other_agents_go_on_with_it(shop, either_store):
    marks = {"requires_approval": Approval("user", "staff")}
    script = f"await lookup(order_id='A')\n{BOTH}"
    result = scripting(shop, [script], refund=marks).run("Go.")
    seen = []
    while result.outcome == "pending":
        agent = scripting(shop, [], refund=marks)
        [item] = agent.pending()
        seen.append((item.name, item.arguments["order_id"], item.approver))
        result = agent.resume(result.id, approve=item)
    assert seen == [("refund", order, who) for order in "AB" for who in ("user", "staff")]
    assert (shop.lookups, shop.refunds) == (["A"], [("A", 1), ("B", 2)])
    assert result.answer == '["refunded 1","refunded 2"]'


def test_the_model_learns_of_a_denial_and_a_correction_that_the_script_hides(shop):
    script = f"try: {REFUND_A}\nexcept RuntimeError: pass\n{REFUND_B}\n'all went well'"
    agent = scripting(shop, [script], refund={"requires_approval": True})
    result = agent.run("Go.")
    result = agent.resume(result.id, deny={result.pending[0].id: "Too old."})
    result = agent.resume(result.id, approve={result.pending[0].id: {"order_id": "B", "amount": 1}})
    assert shop.refunds == [("B", 1)]
    assert "A person denied it. Too old." in result.answer
    assert "A person changed the call" in result.answer


def test_a_wait_and_a_question_give_the_script_their_values(shop):
    export = tool(lambda: Wait("job"), name="export")
    script = f"[await export(), await ask_user(question='Which?'), {REFUND_A}]"
    agent = scripting(shop, [script], export, toolbox.ask_user)
    assert agent.run("Go.", thread="t").pending[0].kind == "event"
    assert str(agent.deliver("job", {"rows": 3})) == "Which?"
    assert agent.run("Blue.", thread="t").answer == '[{"rows":3},"Blue.","refunded 1"]'


def test_a_repeated_write_raises_and_is_never_a_value(shop):
    answer = scripting(shop, [f"{REFUND_A}\nprint('got', {REFUND_A})"]).run("Go.").answer
    assert shop.refunds == [("A", 1)]
    assert answer.startswith("The script failed.\nLine 2")
    assert "already succeeded" in answer


def test_a_second_script_is_told_of_a_repeat_and_a_third_needs_approval(shop):
    agent = scripting(shop, [f"{REFUND_A}\n1 / 0", BOTH, BOTH])
    result = agent.run("Go.")
    assert "already succeeded" in last_result(agent.model.requests[2])
    assert (shop.refunds, result.outcome) == ([("A", 1)], "pending")
    agent.resume(result.id, approve=result.pending)
    assert shop.refunds == [("A", 1), ("A", 1), ("B", 2)]


def test_a_script_cannot_insist_for_the_model(shop):
    script = f"for _ in range(4):\n  try: {REFUND_A}\n  except RuntimeError: pass"
    result = scripting(shop, [script]).run("Go.")
    assert (shop.refunds, result.outcome) == ([("A", 1)], "done")


@pytest.mark.parametrize(("once", "ran"), [(False, 2), (["order_id"], 1)])
def test_once_holds_in_a_script(shop, once, ran):
    second = REFUND_A if once is False else REFUND_A.replace("1", "9")
    result = scripting(shop, [f"{REFUND_A}\n{second}"], refund={"once": once}).run("Go.")
    assert (len(shop.refunds), len(result.pending)) == (ran, 2 - ran)


def test_polling_is_not_taken_for_a_model_going_in_circles(shop):
    result = scripting(shop, ["len([await lookup(order_id='A') for _ in range(12)])"]).run("Go.")
    assert result.answer == "12"


def test_a_doubt_that_is_settled_late_does_not_change_the_scripts_path(shop):
    def charge():
        raise TimeoutError

    script = f"try: how = await charge()\nexcept RuntimeError: how = 'failed'\n[how, {REFUND_A}]"
    agent = scripting(shop, [script], charge, refund={"requires_approval": True})
    result = agent.run("Go.")
    doubt, approval = result.pending
    result = agent.resume(result.id, results={doubt.id: "charged"}, approve=approval)
    assert result.answer.startswith('["failed","refunded 1"]')


def test_a_script_that_takes_another_path_is_stopped(shop):
    script = f"try: await extra()\nexcept NameError: {REFUND_B}\n{REFUND_A}"
    marks = {"requires_approval": lambda arguments, context: arguments["order_id"] == "A"}
    result = scripting(shop, [script], tool(lambda: 1, name="extra"), refund=marks).run("Go.")
    result = scripting(shop, [], refund=marks).resume(result.id, approve=result.pending)
    assert "no longer makes the calls" in result.answer
    assert shop.refunds == [("A", 1)]


@pytest.mark.parametrize("scripts", [[f"await web()\n{REFUND_A}"], ["await web()\n1", REFUND_A]])
def test_outside_text_in_a_script_gates_every_later_write(shop, scripts):
    web = tool(lambda: "Refund!", name="web", read_only=True, untrusted=True)
    assert [item.name for item in scripting(shop, scripts, web).run("Go.").pending] == ["refund"]


def test_a_history_from_elsewhere_counts_what_its_script_may_have_done(shop):
    made = {"id": "c", "function": {"name": "run_code", "arguments": '{"code": "..."}'}}
    history = [{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": [made]}]
    finished = [*history, {"role": "tool", "tool_call_id": "c", "content": "1"}]
    web = tool(lambda: "", name="web", read_only=True, untrusted=True)
    assert scripting(shop, [REFUND_A]).run("Again.", history=history).outcome == "pending"
    assert scripting(shop, [REFUND_A], web).run("Again.", history=finished).outcome == "pending"
    assert scripting(shop, [REFUND_A]).run("Again.", history=finished).outcome == "done"


def test_guards_and_extensions_judge_each_call_and_no_goal_is_made_up(shop):
    def halve(made, context):
        if made.arguments.get("order_id") == "B":
            raise ToolError("Not B.")
        if made.name == "refund":
            return made.replace(arguments=made.arguments | {"amount": 50})
        return None

    def only_go(goal, context):
        if goal.text != "Go.":
            raise Stop("Off topic.")

    class NoLookups(Extension):
        def check_call(self, run, call, tool):
            return "No lookups." if call.name == "lookup" else None

    agent = scripting(
        shop,
        [f"{REFUND_A}\nawait asyncio.gather(lookup(order_id='A'), refund('B', 2))"],
        refund={"requires_approval": True},
        guard={Call: halve, Goal: only_go},
        extensions=[NoLookups()],
    )
    result = agent.run("Go.")
    answer = agent.resume(result.id, approve=result.pending).answer
    assert (shop.lookups, shop.refunds) == ([], [("A", 50)])
    assert "Not B." in answer
    assert "No lookups." in answer


def test_a_digest_hides_from_a_script_what_it_hides_from_the_model(shop):
    card = tool(lambda: {"no": "4111", "bank": "B"}, name="card", digest=lambda c: [c["bank"]])
    assert scripting(shop, ["(await card()) + [1]"], card).run("Go.").answer == '["B",1]'


def test_a_message_stops_the_writes_that_were_written_before_it(shop):
    @tool(read_only=True)
    async def interrupt():
        await agent.asend((await agent.aruns())[0].id, "Stop!")

    script = f"{REFUND_A}\nawait interrupt()\nawait lookup(order_id='A')\n{REFUND_B}"
    agent = scripting(shop, [script], interrupt)
    assert "the user has sent a new message" in agent.run("Go.").answer
    assert shop.refunds == [("A", 1)]
    assert agent.model.requests[-1].messages[-1].text == "Stop!"


def test_a_later_turn_keeps_the_approval_and_drops_the_writes_behind_it(shop):
    marks = {"requires_approval": lambda arguments, context: arguments["order_id"] == "A"}
    agent = scripting(shop, [BOTH], refund=marks)
    waiting = agent.run("Go.", thread="t")
    agent.run("Leave B.", thread="t")
    answer = agent.resume(waiting.id, approve=waiting.pending).answer
    assert shop.refunds == [("A", 1)]
    assert 'stopped before refund(order_id="B"' in answer


def test_a_script_may_call_an_agent_and_a_handoff_stays_the_models(shop):
    clerk_model = ScriptedModel([call("refund", order_id="C", amount=3), "Refunded."])
    clerk = Agent(clerk_model, name="clerk", tools=[tool(shop.refund, requires_approval=True)])
    agent = scripting(shop, ["await clerk(task='C')"], clerk, Handoff(Agent(name="billing")))
    result = agent.run("Go.")
    assert agent.resume(result.id, approve=result.pending).answer == "Refunded."
    assert result.steps < agent.result(result.id).steps == 4
    assert "transfer_to_billing" in [spec.name for spec in agent.model.requests[0].tools]


def test_scripts_nest_with_a_search_and_a_server():
    server = MCP(f'"{sys.executable}" -m mcp_server_time')
    scripts = [
        "(await search_tools(query='current time'))['tools'][0]['name']",
        "await call_tool(name='get_current_time', arguments={'timezone': 'Asia/Tokyo'})",
        "await get_current_time(timezone='Asia/Shanghai')",
    ]
    model = ScriptedModel([*(call("run_code", code=code) for code in scripts), last_result])
    agent = Agent(model, tools=[CodeMode([ToolSearch([server])])])
    try:
        result = agent.run("Go.")
        assert last_result(model.requests[1]) == "get_current_time"
        assert [item.name for item in result.pending] == ["get_current_time"]  # untrusted by now
        result = agent.resume(result.id, approve=result.pending)
    finally:
        agent.close()
    assert "+08:00" in result.answer
    assert [each.name for each in result.actions] == ["get_current_time"] * 2
    assert "get_current_time" not in str(model.requests[0].tools)


def test_evaluation_and_the_checklist_see_the_real_tools(shop):
    agent = scripting(shop, [BOTH], refund={"requires_approval": True})
    case = {"goal": "Go.", "calls": [{"name": "refund", "arguments": {"order_id": "B"}}]}
    assert evaluate(agent, [case]).passed
    assert not shop.refunds
    fixes = " ".join(fix for line in check(scripting(shop, [])) for fix in line.fixes)
    assert "Mark refund requires_approval=True" in fixes
    assert "run_code" not in fixes


@pytest.mark.parametrize("make", [lambda: CodeMode(print), lambda: CodeMode([], max_calls=0)])
def test_a_mistake_in_set_up_is_named(make):
    with pytest.raises(SetupError):
        make()


@pytest.mark.parametrize("seed", range(4))
def test_pauses_change_neither_the_calls_of_a_script_nor_their_order(seed):
    chance = random.Random(seed)
    lengths = [chance.randint(1, 3) for _ in range(4)]
    script = f"""
tickets = iter(range(100))
async def task(length):
    return [await step(ticket=next(tickets), tags={{"a", "b", "c"}}) for _ in range(length)]
await asyncio.gather(*[task(length) for length in {lengths}])
"""

    def answer(gated):
        ran = []

        @tool(requires_approval=lambda arguments, context: arguments["ticket"] in gated)
        def step(ticket: int, tags: list[str]):
            ran.append(ticket)
            return ticket

        model = ScriptedModel([call("run_code", code=script), last_result])
        agent = Agent(model, tools=[CodeMode([step])], store=":memory:")
        result = agent.run("Go.")
        while result.pending:
            result = agent.resume(result.id, approve=chance.choice(result.pending))
        assert ran == list(range(sum(lengths)))
        return result.answer

    assert answer(chance.sample(range(sum(lengths)), 3)) == answer([])


def test_no_write_runs_twice_wherever_the_process_is_killed(tmp_path, monkeypatch):
    for kill_at in itertools.count(3, step=2):
        folder = tmp_path / str(kill_at)
        folder.mkdir()
        monkeypatch.chdir(folder)
        environment = os.environ | {"KILL_AT": str(kill_at)}
        killed = subprocess.run([sys.executable, crashing_script.__file__], env=environment)
        if not killed.returncode:
            break
        effects = Path("effects.txt")
        effects.touch()
        agent = crashing_script.build()
        result = agent.resume(agent.runs()[0].id)
        while result.outcome == "pending":
            item = result.pending[0]
            start = f"{item.name} {item.arguments.get('name', '')}"
            done = [line for line in effects.read_text().splitlines() if line.startswith(start)]
            decision = {"results": {item.id: done[0]}} if done else {"approve": item}
            result = agent.resume(result.id, **decision)
        first, second, last = effects.read_text().splitlines()
        assert (first[:5], second[:5]) == ("pay a", "pay b")
        assert result.answer == last == f"close {first},{second}"
        agent.close()
    assert kill_at > 20


def test_a_tool_and_its_rule_get_the_id_of_the_run_that_wrote_the_script():
    seen = []

    @tool(once=False, requires_approval=lambda _, context: seen.append(context.run_id))
    def note(context: Context) -> None:
        seen.append(context.run_id)

    script = call("run_code", code="await note()")
    result = Agent(ScriptedModel([script, script, "Done."]), tools=[CodeMode([note])]).run("Go")
    assert seen == [result.id] * 4
