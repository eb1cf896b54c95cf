"""`plainloop probe`, against a stand-in model that works, and that fails in one way at a time."""

import json
import random
import re
import string

import pytest
from provider import Say, call, delta, error, prompt_tokens, sse

from plainloop._util.anonymize import anonymize
from plainloop.cli import main

CHECKS = [
    "answer",
    "output cap",
    "tool call",
    "parallel calls",
    "stream",
    "reasoning",
    "typed output",
    "usage",
    "price",
]
PRICE = ("--price", 1, 4)
COUNT = " ".join(map(str, range(1, 61)))


def goal_of(request):
    return next(m["content"] for m in reversed(request["messages"]) if m["role"] == "user")


def results_in(request):
    return [m["content"] for m in request["messages"] if m["role"] == "tool"]


def capable(request):
    """Reply as a model that thinks, and does all that it is asked."""
    goal, results = goal_of(request), results_in(request)
    thought = {"reasoning_content": "Let me see."}
    if "schema" in request["messages"][0]["content"]:
        return Say('{"city": "Lima", "code": 9362}')
    if "Count" in goal:
        return Say(COUNT[:40], finish="length")
    if results:
        return Say(f"The code is {' and '.join(results)}.", extra=thought)
    calls = [call("get_door_code", id=city, city=city) for city in re.findall("Oslo|Lima", goal)]
    return Say(calls=calls, extra=thought) if calls else Say("Paris.")


def ignores_the_cap(request):
    return Say(COUNT) if "Count" in goal_of(request) else capable(request)


def hides_the_cut(request):
    usage = {"prompt_tokens": 30, "completion_tokens": request["max_tokens"]}
    return Say(COUNT[:40], usage=usage) if "Count" in goal_of(request) else capable(request)


def gives_up(request):
    return call("escalate", reason="Hard.") if "France" in goal_of(request) else capable(request)


def never_calls(request):
    return (
        Say("I cannot know that.")
        if request.get("tools") and capable(request).calls
        else capable(request)
    )


def ignores_results(request):
    return Say("The code is 0000.") if results_in(request) else capable(request)


def calls_one_at_a_time(request):
    if "both" not in goal_of(request) or len(results_in(request)) == 2:
        return capable(request)
    city = "Lima" if results_in(request) else "Oslo"
    return call("get_door_code", id=city, city=city)


def refuses_streams(request):
    return error(400, "No streams here.") if request.get("stream") else capable(request)


def buffers_streams(request):
    if not (request.get("stream") and results_in(request)):
        return capable(request)
    usage = {"choices": [], "usage": {"prompt_tokens": 90, "completion_tokens": 5}}
    return sse(delta("stop", content=capable(request).text), usage, "[DONE]")


def refuses_old_reasoning(request):
    if "again" in goal_of(request) and "reasoning_content" in json.dumps(request):
        return error(400, "Unknown field in an earlier turn.")
    return capable(request)


def writes_no_json(request):
    typed = "schema" in request["messages"][0]["content"]
    return Say("Lima, of course.") if typed else capable(request)


def reports_no_usage(request):
    reply = capable(request)
    reply.usage = None
    return reply


def reports_no_usage_in_streams(request):
    return reports_no_usage(request) if request.get("stream") else capable(request)


@pytest.fixture
def probe(provider, capsys):
    """Run the command on a stand-in, and return its status and what it printed."""

    def run(model, *words, name="m", url=provider.url):
        provider.script[:] = [model]
        status = main(["probe", name, "--base-url", url, *map(str, words)])
        return status, capsys.readouterr()

    return run


def checks_with(status, printed):
    checks = json.loads(printed.out)["checks"]
    return {check["check"]: check for check in checks if check["status"] == status}


def test_a_capable_model_passes_every_check(probe, provider):
    status, printed = probe(capable, *PRICE, "--json")
    report = json.loads(printed.out)
    assert (status, report["ok"], list(checks_with("ok", printed))) == (0, True, CHECKS)
    assert 0 < report["cost_cents"] < report["max_cost_cents"] == 1
    assert not provider.complaints


def test_the_cost_is_stated_before_the_first_request(probe, capsys):
    before = []

    def model(request):
        before.append(capsys.readouterr().out)
        return capable(request)

    probe(model, *PRICE)
    assert "at most 1 US cent." in before[0]


@pytest.mark.parametrize(
    ("model", "failed", "words"),
    [
        (ignores_the_cap, ["output cap"], "spending limit"),
        (hides_the_cut, ["output cap"], "max_output"),
        (gives_up, ["answer"], "when to escalate"),
        (never_calls, CHECKS[2:6], "prompted"),
        (ignores_results, CHECKS[2:6], "chat template"),
        (calls_one_at_a_time, ["parallel calls"], "max_steps"),
        (refuses_streams, ["stream"], "No streams here."),
        (buffers_streams, ["stream"], "one piece"),
        (refuses_old_reasoning, ["reasoning"], "turn thinking off"),
        (writes_no_json, ["typed output"], "simpler output="),
        (reports_no_usage, ["usage"], "are missing."),
        (reports_no_usage_in_streams, ["usage"], "missing in streams"),
    ],
)
def test_each_fault_fails_its_own_check_with_a_remedy(probe, model, failed, words):
    status, printed = probe(model, *PRICE, "--max-cost-cents", 5, "--json")
    found = checks_with("failed", printed)
    assert (status, list(found)) == (1, failed)
    assert all(check["remedy"] for check in found.values())
    assert words in found[failed[0]]["detail"] + found[failed[0]]["remedy"]


def test_a_model_that_does_not_think_is_no_failure(probe):
    def model(request):
        reply = capable(request)
        reply.extra = {}
        return reply

    status, printed = probe(model, *PRICE, "--json")
    assert (status, list(checks_with("skipped", printed))) == (0, ["reasoning"])


def test_a_code_may_be_spelt_out(probe):
    def model(request):
        return "It is 4-8-1-7." if "again" in goal_of(request) else capable(request)

    assert probe(model, *PRICE)[0] == 0


def test_thinking_that_fills_the_cap_is_named(probe):
    thinker = Say(finish="length", extra={"reasoning_content": "Hmm."})
    status, printed = probe(lambda request: thinker, *PRICE, "--json")
    assert status == 1
    assert "reasoning_effort" in checks_with("failed", printed)["answer"]["remedy"]


def test_an_unknown_price_is_a_finding_and_tokens_are_the_ceiling(probe):
    status, printed = probe(capable, "--json")
    assert (status, list(checks_with("failed", printed))) == (1, ["price"])
    assert "at most 30,000 tokens" in printed.err


@pytest.mark.parametrize("ceiling", [0, 0.05, 0.4, 1, 3])
def test_the_ceiling_holds_against_a_model_that_spends_all_it_may(probe, provider, ceiling):
    def greedy(request):
        reply = capable(request)
        reply.usage = {"prompt_tokens": prompt_tokens(request)}
        reply.usage["completion_tokens"] = request["max_tokens"]
        return reply

    status, printed = probe(greedy, *PRICE, "--max-cost-cents", ceiling, "--json")
    billed = sum(prompt_tokens(sent) + 4 * sent["max_tokens"] for sent in provider.requests) / 1e4
    assert billed <= ceiling
    assert json.loads(printed.out)["cost_cents"] == pytest.approx(billed)
    assert status == 1
    assert "--max-cost-cents" in json.dumps(checks_with("not run", printed))


@pytest.mark.parametrize(("price", "ceiling"), [((0.1, 0.4), 1), ((3, 15), 3), ((10, 50), 10)])
def test_the_default_ceiling_lets_a_dear_model_finish(probe, price, ceiling):
    status, printed = probe(capable, "--price", *price, "--json")
    assert (status, json.loads(printed.out)["max_cost_cents"]) == (0, ceiling)


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_a_refused_key_ends_the_probe_and_nothing_private_is_shown(
    probe, provider, monkeypatch, form
):
    monkeypatch.setenv("MY_KEY", "hunter2")
    secrets = ["hunter2", "gpu7.acme.internal", "/srv/acme/conf.yaml", "tenant-blue", "sk-ab***yz"]
    refusal = error(401, f"Wrong key: {' '.join(secrets)} at {provider.url}")
    status, printed = probe(
        lambda request: refusal,
        *("--api-key-env", "MY_KEY", *form),
        name="/home/ann/weights/tuned",
        url=f"{provider.url}/tenant-blue",
    )
    shown = printed.out + printed.err
    assert (status, len(provider.requests)) == (1, 1)
    assert provider.headers[0]["Authorization"] == "Bearer hunter2"
    assert "401: Wrong key" in shown
    assert [secret for secret in [*secrets, "127.0.0.1", "ann/"] if secret in shown] == []


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        (["--max-cost-cents", 1], "--price"),
        ([*PRICE, "--max-cost-cents", "nan"], "finite"),
        (["--api-key-env", "sk-pasted-by-mistake"], "name of a variable"),
        (["--options", "[]"], "JSON object"),
        (["--options", '{"fallback": "local"}'], "one model"),
        (["--options", '{"self": 1}'], "no option named self"),
    ],
)
def test_wrong_usage_sends_nothing(probe, provider, words, remedy):
    status, printed = probe(capable, *words)
    assert (status, provider.requests) == (2, [])
    assert remedy in printed.err
    assert "sk-pasted" not in printed.err


def test_options_reach_the_request(probe, provider):
    probe(capable, "--options", '{"reasoning_effort": "low"}')
    assert {sent["reasoning_effort"] for sent in provider.requests} == {"low"}


@pytest.mark.parametrize(
    "private",
    [
        "https://ann:pw@llm.acme.com/v1?key=1",
        "llm.acme.cn",
        "gpubox:8000",
        "10.2.3.4:8000",
        "fd00::1:2",
        "ann@acme.com",
        r"C:\Users\ann\model.gguf",
        r"\\files\ann\model.gguf",
        "~/ann/model.gguf",
        "org-AbCdEfGh",
        "acct_12345678",
        "2100456789",
        "arn:aws:iam::123456789012:user/ann",
        "projects/acme-prod/locations/us",
    ],
)
def test_private_text_is_blanked(private):
    for before, after in [("See ", "."), ("无法访问", "，请重试"), ("('", "')")]:
        shown = anonymize(before + private + after)
        assert re.match(rf"{re.escape(before)}\[\w+\]", shown)
        assert not re.search(r"ann|acme|gpubox|\d", shown)


def test_random_keys_are_blanked_and_useful_text_is_kept():
    rng = random.Random(1)
    for _ in range(100):
        key = (
            "".join(rng.choices(string.ascii_letters + string.digits, k=rng.randint(20, 60))) + "7"
        )
        assert anonymize(f"Bad token {key}.") == "Bad token [id]."
    for text in [
        "anthropic:claude-sonnet-4-5-20250929",
        "local:HuggingFaceTB/SmolLM3-3B",
        "ollama:qwen2.5:14b",
        "The provider answered 400: tools[0].function.name is wrong; use max_completion_tokens.",
    ]:
        assert anonymize(text) == text
