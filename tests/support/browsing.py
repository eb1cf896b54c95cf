"""What the tests of the pages share."""

import pytest
from provider import call

playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
expect = playwright.expect
expect.set_options(timeout=30_000)

REFUND = call("refund", order_id="A", amount=149)
GATED = {"requires_approval": True}


def press(within, text):
    within.get_by_text(text, exact=True).first.click()


def refresh(page):
    """Do at once what the page does every few seconds."""
    page.evaluate("import('/static/live.js').then((live) => live.refresh())")
