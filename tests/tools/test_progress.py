import sys
from pathlib import Path

from provider import call

from plainloop import MCP, Agent, CallFinished, Context, Progress, tool
from plainloop.runs.trace import lines_for
from plainloop.service.views import customer_event

SHOP = [sys.executable, str(Path(__file__).parents[1] / "support" / "mcp_server.py")]


@tool(read_only=True)
def export(rows: int, context: Context) -> str:
    """Export rows."""
    for row in range(1, rows + 1):
        context.progress(f"row {row}", done=row, total=rows)
    return "exported"


def reports(events):
    return [event for event in events if isinstance(event, Progress)]


def test_progress_streams_before_the_result_and_is_neither_stored_nor_sent(provider):
    provider.say(call("export", rows=2), "Done.")
    agent = Agent(provider.model(), tools=[export])
    events = list(agent.stream("Export"))
    first, second = reports(events)
    assert (first.name, first.text, first.done, first.total) == ("export", "row 1", 1, 2)
    assert isinstance(events[events.index(second) + 1], CallFinished)
    assert lines_for(first) == ["   export: 1/2 row 1"]
    assert "row 1" not in str(customer_event(first, str))
    assert not reports(agent.events(first.run_id))
    assert provider.results() == ["exported"]


def test_a_flood_is_thinned_and_its_last_report_arrives(provider):
    provider.say(call("export", rows=100_000), "Done.")
    seen = reports(Agent(provider.model(), tools=[export]).stream("Export"))
    assert 100 < len(seen) < 10_000
    assert seen[-1].done == 100_000


def test_a_run_that_nobody_streams_ignores_progress(provider):
    provider.say(call("export", rows=2), "Done.")
    assert Agent(provider.model(), tools=[export]).run("Export").answer == "Done."


def test_text_that_a_guard_would_check_is_left_out(provider):
    provider.say(call("export", rows=1), "Done.")
    agent = Agent(provider.model(), tools=[export], guard={CallFinished: lambda event: None})
    assert [(each.text, each.done) for each in reports(agent.stream("Export"))] == [("", 1)]


def test_an_mcp_servers_progress_streams(provider):
    provider.say(call("export"), "Done.")
    with Agent(provider.model(), tools=[MCP(SHOP)]) as agent:
        seen = reports(agent.stream("Export"))
    assert [(each.text, each.done, each.total) for each in seen] == [("正在导出", 1, 2)]
