"""One real Chromium for all the tests of the pages."""

import shutil

import pytest
from served import TOKEN, serve
from stores import either_store, postgres_server, postgres_url

__all__ = ["either_store", "postgres_server", "postgres_url", "serve"]

QUIET = "background-networking component-update sync gpu quic"


# Not for the session, since Playwright keeps an event loop running in this thread.
@pytest.fixture(scope="package")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        flags = [f"--disable-{name}" for name in QUIET.split()]
        yield driver.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def visit(serve, browser):  # after `serve`, so that pages close before their server
    contexts, problems = [], []

    def open_page(api, path="/", token=TOKEN, **options):
        contexts.append(context := browser.new_context(base_url=api.url, **options))
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda said: "Security" in said.text and problems.append(said.text))
        page.on("request", lambda sent: sent.url.startswith(api.url) or problems.append(sent.url))
        page.goto(f"{path}{'&' if '?' in path else '?'}token={token}" if token else path)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not problems
