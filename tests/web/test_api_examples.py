"""The two served examples, driven as their docstrings say."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

from provider import call
from served import on_a_port, until

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_support_behind_a_login(provider):
    example = runpy.run_path(str(EXAMPLES / "support_login.py"))
    example["agent"].model = provider.model()
    refunds = [call("refund", order_id=order, amount=149) for order in ("ORD-3", "ORD-1")]
    provider.say(*refunds, "Refunded.")
    with example["agent"], on_a_port(example["app"]) as api:
        api.base_url = f"{api.url}/agent"
        assert api.get("/api/runs").status_code == 401
        api.headers["cookie"] = "session=demo-lin"
        run = api.start("Refund 149 for order ORD-1.", thread="help")
        assert "You have no order ORD-3." in provider.results()[0]
        api.act(run, "approve", call=run["pending"][0]["id"], wait=True)
        assert (api.get("/api/pending").json(), example["REFUNDS"]) == ([], {})

        api.headers["cookie"] = "session=demo-desk"
        assert "ORD-1" in api.get("/inbox").text
        [item] = api.get("/api/pending").json()
        assert api.act(run, "approve", call=item["id"], wait=True).json()["text"] == "Refunded."
    assert example["REFUNDS"] == {"ORD-1": 149}


def test_a_webhook_agent_waits_for_its_job(provider, monkeypatch, capsys):
    monkeypatch.setenv("WEBHOOK_SECRET", "secret")
    source = (EXAMPLES / "webhook_export.py").read_text("utf-8")
    model = f"from plainloop import Model\nagent.model = Model('m', base_url={provider.url!r})"
    Path("app.py").write_text(source + model, "utf-8")
    example = runpy.run_path("app.py")
    agent = example["agent"]
    provider.say(call("export", month="2026-11"), call("reply_to_ticket", text="Here."), "Done.")
    command = [sys.executable, "-m", "plainloop", "worker", "app.py"]
    with (
        agent,
        on_a_port(example["app"]) as api,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker,
    ):
        try:
            ticket = {"event_id": "evt_81", "ticket": "T-7", "text": "Export 2026-11."}
            assert api.post("/tickets", json=ticket).status_code == 401
            api.headers["x-secret"] = "secret"
            [run_id] = {api.post("/tickets", json=ticket).json()["run"] for _ in range(2)}
            job = re.search(r"job (\w+)", worker.stdout.readline())[1]
            until(agent.pending)
            for _ in range(2):
                assert api.post(f"/jobs/{job}", json={"url": "/11.csv"}).json() == {"run": run_id}
            [item] = agent.pending()
            assert agent.resume(run_id, approve=item).answer == "Done."
        finally:
            worker.terminate()
        printed = worker.stdout.read() + capsys.readouterr().out
    assert f"{run_id} {item.id}" in printed
    assert printed.count("Reply to T-7: Here.") == 1 and "Starting job" not in printed
    assert provider.results()[0] == '{"url":"/11.csv"}'
