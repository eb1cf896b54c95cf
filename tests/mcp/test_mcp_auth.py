"""A token for each user, and OAuth: with a server on the official SDK, and the official suite."""

import asyncio
import logging
import os
import subprocess
import sys
import time
import webbrowser
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mcp_conformance_client
import pytest
from door_clients import npm_program
from mcp.client.oauth import BearerAuth
from mcp_bank import Authority, serving

from plainloop import MCP, Agent, CallFinished, Context, SetupError, ToolSearch
from plainloop.mcp import server as mcp_server
from plainloop.testing import ScriptedModel, call


@pytest.fixture
def bank(monkeypatch, tmp_path, caplog):
    """Serves the bank, and afterwards looks for its tokens wherever they must not be."""
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("PLAINLOOP_OAUTH_FOLDER", str(tmp_path / "tokens"))
    monkeypatch.setattr(webbrowser, "open", mcp_conformance_client.visit)
    authority = Authority()
    with serving(authority) as (authority.server, authority.url):
        yield authority
    kept = "".join(record.getMessage() for record in caplog.get_records("call")).encode()
    kept += b"".join(file.read_bytes() for file in Path(".plainloop").glob("*") if file.is_file())
    assert not [secret for secret in authority.secrets if secret.encode() in kept]


def whoami(source, **options):
    agent = Agent(ScriptedModel([call("whoami"), "Done."]), tools=[source])
    result = agent.run("Who am I?", **options)
    [finished] = [each for each in agent.events(result.id) if isinstance(each, CallFinished)]
    return finished.text


def test_each_user_has_their_own_token_even_past_the_limit_of_connections(bank, monkeypatch):
    monkeypatch.setattr(mcp_server, "MAX_SESSIONS", 2)
    users = ["ann", "bob", "张三"]
    tokens = {user: bank.issue(user).access_token for user in users}
    source = MCP(bank.url, auth=lambda context: tokens[context.user])
    with ThreadPoolExecutor(6) as pool:
        said = list(pool.map(lambda user: whoami(source, user=user), users * 2))
    assert said == [f"{user} with [key]" for user in users * 2]


def test_a_token_from_deps_is_not_shared_by_runs_with_no_user(bank):
    async def token(context):
        return f"Bearer {context.deps}"

    source = MCP(bank.url, auth=token)
    for person in ("ann", "bob"):
        assert whoami(source, deps=bank.issue(person).access_token) == f"{person} with [key]"


def test_a_user_with_no_token_has_no_tools_also_through_a_search(bank):
    tokens = {"ann": bank.issue("ann").access_token}
    source = MCP(bank.url, auth=lambda context: tokens.get(context.user))
    search = ToolSearch([source.marked("pay", requires_approval=True)])
    assert whoami(search, user="ann") == "ann with [key]"
    assert "There is no tool" in whoami(search, user="bob")


def test_a_bad_token_is_a_clear_error_that_does_not_quote_it(bank):
    def broken(context):
        raise ValueError("hunter2-hunter2")

    cases = {
        broken: "failed with ValueError",
        lambda _: "hunter2\nhunter2": "no spaces",
        lambda _: "": "no spaces",
        lambda _: "hunter2-hunter2": "HTTP 401",
    }
    for auth, words in cases.items():
        with pytest.raises(SetupError, match=words) as raised:
            whoami(MCP(bank.url, auth=auth))
        assert "hunter2" not in str(raised.value)


def test_auth_is_refused_where_it_would_reach_the_wrong_server_or_none():
    with pytest.raises(SetupError, match="use headers="):
        MCP("http://127.0.0.1:1", auth="a-token")
    two = {"mcpServers": {name: {"url": f"http://127.0.0.1:1/{name}"} for name in "ab"}}
    for server, words in [(two, "to the others"), ("a-command", "at a URL")]:
        with pytest.raises(SetupError, match=words):
            asyncio.run(MCP(server, auth=lambda _: "token").list_tools())


def test_an_auth_object_of_the_sdk_is_one_account_for_all(bank):
    source = MCP(bank.url, auth=BearerAuth(bank.issue("shop").access_token))
    assert whoami(source, user="ann") == "shop with [key]"


def test_a_sign_in_lasts_is_refreshed_and_is_owner_only(bank):
    source = MCP(bank.url, auth="oauth")
    assert whoami(source) == "ann with [key]"
    bank.access.clear()
    assert whoami(source) == "ann with [key]"
    bank.access.clear()
    assert whoami(MCP(bank.url, auth="oauth")) == "ann with [key]"  # as after a restart
    assert (bank.sign_ins, len(bank.secrets)) == (1, 6)
    if os.name != "nt":
        assert {path.stat().st_mode & 0o077 for path in Path().glob("tokens/**/*")} == {0}
        assert Path("tokens").stat().st_mode & 0o077 == 0


def test_a_damaged_file_of_tokens_is_named(bank):
    whoami(MCP(bank.url, auth="oauth"))
    for file in Path("tokens").iterdir():
        file.write_text("damaged")
    with pytest.raises(SetupError, match=r"folder of tokens, .*tokens, or delete it"):
        whoami(MCP(bank.url, auth="oauth"))


def test_each_user_signs_in_for_themselves(bank):
    source = MCP(bank.url, auth="oauth")
    for bank.person in ("ann", "bob"):
        whoami(source, user=bank.person)
    assert [whoami(source, user=user)[:3] for user in ("ann", "bob")] == ["ann", "bob"]
    assert bank.sign_ins == 2


def test_a_served_run_opens_no_browser_but_uses_its_users_sign_in(bank):
    source = MCP(bank.url, auth="oauth")
    whoami(source, user="ann")
    assert asyncio.run(source.offer(Context("", "ann", served=True))).tools
    with pytest.raises(SetupError, match="opens no browser"):
        asyncio.run(source.offer(Context("", "bob", served=True)))
    assert bank.sign_ins == 1


def test_a_person_may_take_longer_than_connect_timeout(bank, monkeypatch):
    def slowly(url):
        time.sleep(4.2)
        mcp_conformance_client.visit(url)

    monkeypatch.setattr(webbrowser, "open", slowly)
    assert whoami(MCP(bank.url, auth="oauth", connect_timeout=4)) == "ann with [key]"


def test_a_person_who_refuses_is_asked_once(bank):
    bank.person = None
    with pytest.raises(SetupError, match="Sign in to the MCP server"):
        whoami(MCP(bank.url, auth="oauth"))
    assert bank.sign_ins == 1


SCENARIOS = [
    "auth/metadata-default",
    "auth/scope-step-up",
    "auth/pre-registration",
    "auth/iss-wrong-issuer",
    "auth/resource-mismatch",
    "sep-2322-client-request-state",
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_conformance_suites_client_scenario(scenario, monkeypatch):
    monkeypatch.setenv("PLAINLOOP_OAUTH_FOLDER", "tokens")
    client = f"{sys.executable} {mcp_conformance_client.__file__}"
    command = [npm_program("conformance"), "client", "--command", client, "--scenario", scenario]
    done = subprocess.run([*command, "--timeout", "120000"], capture_output=True, encoding="utf-8")
    output = done.stdout + done.stderr
    assert done.returncode == 0 and " 0 failed" in output, output
