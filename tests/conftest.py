import logging
import os
import signal

import pytest
from hypothesis import HealthCheck, settings
from provider import Provider

from plainloop import Agent, tool

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A background job ignores Ctrl-C, and so would the processes that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working directory, and none of the developer's keys or settings."""
    monkeypatch.chdir(tmp_path)
    logging.getLogger("plainloop").setLevel(logging.NOTSET)  # the command line raises it
    for name in list(os.environ):
        if name.startswith("PLAINLOOP_") or name.endswith("_API_KEY"):
            monkeypatch.delenv(name)


@pytest.fixture
def provider():
    server = Provider()
    yield server
    server.close()
    assert not server.complaints


@pytest.fixture(params=["run", "stream"])
def go(request):
    """Runs an agent, once without streaming and once with."""

    def run(agent, goal="Refund order A.", **options):
        if request.param == "run":
            return agent.run(goal, **options)
        return list(agent.stream(goal, **options))[-1].result

    return run


class Shop:
    """Tools that note what they really did."""

    def __init__(self, provider):
        self.provider, self.lookups, self.refunds = provider, [], []

    @tool(read_only=True)
    def lookup(self, order_id: str) -> dict:
        """Look up an order."""
        self.lookups.append(order_id)
        return {"order_id": order_id, "amount": 149}

    def refund(self, order_id: str, amount: int) -> str:
        """Refund an order."""
        self.refunds.append((order_id, amount))
        return f"refunded {amount}"

    def agent(self, *more, refund=None, **options):
        """`refund` holds the marks for that tool."""
        tools = [self.lookup, tool(self.refund, **refund or {}), *more]
        return Agent(options.pop("model", None) or self.provider.model(), tools=tools, **options)


@pytest.fixture
def shop(provider):
    return Shop(provider)
