"""Windows and output caps: from the table, and from refusals."""

import asyncio
import json

import pytest
from provider import Say, call, error, prompt_tokens

from plainloop import Agent, Model
from plainloop.models.errors import classify

HISTORY = [{"role": role, "content": "pear " * 400} for role in ["user", "assistant"] * 12]


def info(name, **options):
    return asyncio.run(Model(name, api_key="key", **options).prepare())


@pytest.mark.parametrize(
    ("name", "options", "limits"),
    [
        ("deepseek:deepseek-flash", {}, (1_000_000, 32_768, 393_216)),
        ("deepseek:deepseek-flash", {"max_output": 500}, (1_000_000, 500, 500)),
        ("anthropic:claude-haiku-4-5", {}, (200_000, 8192, 64_000)),
        ("anthropic:claude-opus-5-5", {}, (1_000_000, 16_384, 128_000)),
        ("openai:gpt-4", {}, (8192, 4096, 4096)),
        ("openai:gpt-4", {"context_window": 5000}, (5000, 4096, 4096)),
        ("together:openai/gpt-oss-120b", {}, (131_072, 32_768, 32_768)),
        ("mistral:codestral-2508", {}, (256_000, 8192, 131_072)),
        ("xai:grok-4.3", {"max_output": 500}, (1_000_000, 500, 1_000_000)),
        ("vllm:gpt-oss-120b", {}, (None, 8192, 131_072)),
    ],
)
def test_the_window_the_cap_and_the_output_limit(name, options, limits):
    found = info(name, **options)
    assert (found.context_window, found.max_output, found.output_limit) == limits


def test_only_reasoning_at_xai_obeys_no_cap():
    names = ["xai:grok-4.3", "xai:grok-4.20-non-reasoning", "deepseek:deepseek-flash"]
    assert [info(name).obeys_cap for name in names] == [False, True, True]


def test_only_a_paid_providers_unlisted_model_has_an_assumed_price():
    [rate] = info("openrouter:acme/new").assumed_rates
    assert (rate.input, rate.output) == (10, 50)
    assert not info("openrouter:acme/new", price=(1, 1)).assumed_rates
    assert not info("m", base_url="http://127.0.0.1:9/v1").assumed_rates


@pytest.mark.parametrize(
    ("refusal", "cap"),
    [
        (
            "max_tokens is too large: 8192. This model supports at most 4096 completion tokens.",
            4096,
        ),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 2000]", 2000),
        ("max_tokens: 8192 > 3000, which is the maximum allowed number of output tokens", 3000),
        ("maxOutputTokens is 8192 but the range is from 1 (inclusive) to 2049 (exclusive)", 2048),
        ("max_tokens参数非法：限制数值范围[1,1024]", 1024),
        ("max_tokens is too large", 4096),
    ],
)
def test_a_refused_cap_is_lowered_for_that_conversation_alone(provider, shop, refusal, cap):
    provider.say(error(400, refusal), call("lookup", order_id="A"), "One.", "Two.")
    agent = shop.agent(model=provider.model(retries=0))
    assert [agent.run("Go").answer for _ in range(2)] == ["One.", "Two."]
    assert [request["max_tokens"] for request in provider.requests] == [8192, cap, cap, 8192]


def test_a_limit_on_tokens_a_minute_is_met_after_one_refusal(provider, shop):
    def answer(request):
        asked = prompt_tokens(request) + request["max_completion_tokens"]
        if asked > 6000:
            words = f"Request too large on tokens per minute (TPM): Limit 6000, Requested {asked}"
            return error(413, words)
        done = len(provider.results())
        return "Done." if done == 3 else call("lookup", order_id=str(done))

    provider.say(answer)
    assert shop.agent(model=provider.model("groq:m")).run("Go").answer == "Done."
    assert len(provider.requests) == 5


def test_a_window_that_equals_the_cap_is_known_by_its_numbers(provider):
    def answer(request):
        size = prompt_tokens(request) + request["max_tokens"]
        return error(400, f"Summe {size} über Grenze 8192") if size > 8192 else "Done."

    provider.say(answer)
    assert Agent(provider.model()).run("Go").answer == "Done."


@pytest.mark.parametrize("finish", ["length", "stop"])
def test_a_thought_that_fills_the_cap_gets_more_room(provider, finish):
    def answer(request):
        usage = {"prompt_tokens": 100, "completion_tokens": request["max_tokens"]}
        return "42" if request["max_tokens"] > 20_000 else Say("", finish=finish, usage=usage)

    provider.say(answer)
    assert Agent(provider.model()).run("Go").answer == "42" and len(provider.requests) == 2


@pytest.mark.parametrize(
    "wording",
    [
        "Die Anfrage hat {size} Einheiten; erlaubt sind 5000.",
        "The input ({size} tokens) is longer than the model's context length (5000 tokens).",
        "`inputs` tokens + `max_new_tokens` must be <= 5000. Given: {size} `inputs` tokens",
        "输入内容过长，请缩短后重试",
    ],
)
def test_an_overflow_in_any_wording_leads_to_compaction(provider, wording):
    def answer(request):
        size = prompt_tokens(request)
        return error(400, wording.format(size=size)) if size > 5000 else "Done."

    provider.say(answer)
    assert Agent(provider.model()).run("Go", history=HISTORY).answer == "Done."


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (429, "Rate limit: input tokens exceed 30000 per minute"),
        (400, "messages.2.content.0.image: At least one dimension exceeds 8000 pixels"),
        (400, "Invalid 'tools[0].function.description': string too long, maximum length 1024"),
        (400, "max_tokens must be less than or equal to 4096"),
        (500, "context deadline exceeded"),
    ],
)
def test_other_limits_are_no_overflow(status, message):
    assert classify(status, json.dumps({"error": {"message": message}}).encode()).kind != "overflow"
