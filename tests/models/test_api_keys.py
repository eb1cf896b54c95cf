"""`api_key` as a function."""

import asyncio
import itertools

import pytest
from provider import Raw, call, error

from plainloop import Agent
from plainloop.models.embeddings import embed


@pytest.fixture(params=["blocking", "async"])
def tokens(request):
    numbers = itertools.count()

    def mint():
        return f"token-number-{next(numbers)}\n"

    async def mint_async():
        return mint()

    return mint if request.param == "blocking" else mint_async


def sent(provider):
    return [
        headers["Authorization"].removeprefix("Bearer token-number-")
        for headers in provider.headers
    ]


def test_each_request_gets_a_fresh_key(provider, shop, tokens):
    provider.say(call("lookup", order_id="A"), "Done.")
    assert shop.agent(model=provider.model(api_key=tokens)).run("Go").answer == "Done."
    assert sent(provider) == ["0", "1"]


def test_a_key_that_expired_on_its_way_is_replaced_once_and_never_shown(provider, tokens, caplog):
    provider.say(lambda request: error(401, f"Bad: {provider.headers[-1]['Authorization']}"))
    agent = Agent(provider.model(api_key=tokens))
    result = agent.run("Go")
    assert sent(provider) == ["0", "1"] and "Bad: Bearer [key]" in result.summary
    assert "token-number" not in repr(agent.events(result.id)) + caplog.text


def test_an_expired_key_may_be_refused_with_403(provider, tokens):
    provider.say(error(403, "The security token is expired"), "Done.")
    assert Agent(provider.model(api_key=tokens)).run("Go").answer == "Done."
    assert sent(provider) == ["0", "1"]


def fail():
    raise RuntimeError("the client secret is hunter2")


@pytest.mark.parametrize("function", [fail, lambda: None, lambda: "hunter2\nX-Other: 1"])
def test_a_function_that_gives_no_key_is_named_and_not_quoted(provider, function):
    result = Agent(provider.model(api_key=function, retries=0)).run("Go")
    assert "The api_key function" in result.summary and "hunter2" not in result.summary
    assert (provider.requests, result.cost_cents) == ([], 0)


def test_embeddings_use_the_function_too(provider, tokens):
    provider.check = lambda request: None
    provider.say(Raw([b'{"data": [{"embedding": [0.5]}]}']))
    assert asyncio.run(embed(provider.model(api_key=tokens), ["tea"])) == [[0.5]]
    assert (sent(provider), provider.requests) == (["0"], [{"model": "test", "input": ["tea"]}])


def test_a_key_is_hidden_however_it_was_given_or_is_quoted(provider):
    provider.say(error(401, "Bad: in-header-1, in-query-1, with%2Fslash%3D, 2026-01-01"))
    model = provider.model(
        base_url=f"{provider.url}?api-version=2026-01-01&api-key=in-query-1",
        api_key="with/slash=",
        extra_headers={"Proxy-Authorization": "Bearer in-header-1"},
    )
    assert "Bad: [key], [key], [key], 2026-01-01" in Agent(model).run("Go").summary
