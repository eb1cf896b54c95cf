"""Trying a run again from a step, in a real Chromium."""

from browsing import REFUND, expect, press
from provider import call
from served import CHAT_TOKEN

from plainloop.events import Requested

LOOK = call("lookup", order_id="A")


def test_the_two_paths_show_side_by_side(serve, visit, shop, provider, either_store):
    provider.say("Hello.", LOOK, "I cannot.", REFUND, "<b>Refunded</b>")
    agent = shop.agent(store=either_store)
    agent.run("Hi", thread="t")
    bad = agent.run("Refund A", thread="t")
    page = visit(serve(agent), f"/runs/{bad.id}")
    press(page, "Step 2")
    press(page, "Try again from here")
    paths = page.locator(".paths pre")
    expect(paths).to_contain_text(["I cannot.", "<b>Refunded</b>"])
    assert paths.first.bounding_box()["y"] == paths.last.bounding_box()["y"]
    assert (shop.lookups, shop.refunds, len(agent.runs()), len(provider.requests)) == (
        ["A"],
        [],
        2,
        5,
    )


def test_only_staff_of_the_runs_own_agent_can_spend_on_it(serve, shop, provider):
    provider.say("Hello.")
    run = shop.agent().run("Hi")
    [seq] = [each.seq for each in shop.agent().events(run.id) if isinstance(each, Requested)]
    path = f"/runs/{run.id}/{seq}/again"
    api = serve(shop.agent())
    with api.using(CHAT_TOKEN) as customer:
        assert customer.post(path).status_code == 403
    assert api.post(f"/runs/{run.id}/0/again").status_code == 404
    assert serve(shop.agent(), read_only=True).post(path).status_code == 403
    assert serve(shop.agent(name="other")).post(path).status_code == 400
    assert len(provider.requests) == 1
