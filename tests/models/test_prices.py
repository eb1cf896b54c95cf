"""Prices. `prepare` makes no request, so the providers' addresses here are only names."""

import asyncio
import tomllib
from importlib.resources import files

import pytest
from provider import Say

from plainloop import Agent, Model, ModelInfo, SetupError
from plainloop.messages import Usage

INTERNATIONAL = "https://dashscope-intl.aliyuncs.com/compatible-mode/v1"


def info(name, **options):
    return asyncio.run(Model(name, api_key="key", **options).prepare())


def dollars(name, *counts, **options):
    return ModelInfo.cost_cents(info(name, **options), Usage(*counts)) / 100


@pytest.mark.parametrize(
    ("name", "list_id"),
    [
        ("anthropic:claude-sonnet-4-5-20250929", "anthropic"),
        ("anthropic:claude-opus-5-5", "anthropic"),
        ("openai:gpt-5.6-sol", "openai"),
        ("openai:gpt-5-nano-2025-08-07", "openai"),
        ("gemini:gemini-2.5-pro", "google"),
        ("xai:grok-4.3", "x-ai"),
        ("kimi:kimi-k2.5", "moonshotai"),
        ("minimax:MiniMax-M2.5", "minimax"),
        ("zai:glm-4.7", "zai"),
        ("cerebras:gpt-oss-120b", "cerebras"),
        ("together:openai/gpt-oss-120b", "together"),
        ("fireworks:accounts/fireworks/models/gpt-oss-120b", "fireworks"),
        ("openrouter:anthropic/claude-sonnet-4.5", "openrouter"),
    ],
)
@pytest.mark.parametrize("tokens", [5000, 200_000, 300_000])
def test_a_bill_is_what_genai_prices_makes_of_it(name, list_id, tokens):
    import genai_prices

    usage = genai_prices.Usage(
        input_tokens=tokens, output_tokens=700, cache_read_tokens=2000, cache_write_tokens=1000
    )
    theirs = genai_prices.calc_price(usage, name.partition(":")[2], provider_id=list_id)
    assert dollars(name, tokens, 700, 2000, 1000) == pytest.approx(float(theirs.total_price))


def test_qwen_by_tier_mode_and_host():
    plus = "qwen:qwen-plus"
    assert dollars(plus, 128_000, 1000) == pytest.approx((0.128 * 0.8 + 0.002) / 7)
    assert dollars(plus, 200_000, 1000) == pytest.approx((0.2 * 2.4 + 0.02) / 7)
    assert dollars(plus, 1000, 1000, 1000) == pytest.approx((0.00016 + 0.002) / 7)
    assert dollars(plus, 1000, 1000, enable_thinking=True) == pytest.approx(0.0088 / 7)
    assert dollars(plus, 1000, 1000, base_url=INTERNATIONAL) == pytest.approx(0.0016)
    assert dollars("qwen-plus", 1000, 1000, base_url=INTERNATIONAL) == pytest.approx(0.0016)


def test_doubao_by_tier():
    bill = dollars("doubao:doubao-seed-2-0-pro-260215", 40_000, 1000)
    assert bill == pytest.approx((0.04 * 4.8 + 0.024) / 7)


def test_our_tiers_start_at_zero_and_rise():
    lists = tomllib.loads(files("plainloop.models").joinpath("prices.toml").read_text("utf-8"))
    for tiers in (tiers for own in lists.values() for tiers in own.get("models", {}).values()):
        assert tiers[0][0] == 0
        assert all(list(column) == sorted(column) for column in zip(*tiers, strict=True))
        for _, read, cached, *out in tiers:
            assert 0 < cached <= read
            assert read < min(out) or out == [0]  # an embedding model writes nothing


def test_inference_in_the_us_costs_a_tenth_more():
    usual = dollars("anthropic:claude-sonnet-5-5", 5000, 700, 2000, 1000)
    in_the_us = dollars("anthropic:claude-sonnet-5-5", 5000, 700, 2000, 1000, inference_geo="us")
    assert in_the_us == pytest.approx(usual * 1.1)


def test_an_hour_of_cache_costs_double():
    hour = {"type": "ephemeral", "ttl": "1h"}
    bill = dollars("anthropic:claude-sonnet-4-5", 1000, 0, 0, 1000, cache_control=hour)
    assert bill == pytest.approx(0.006)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("openai:gpt-5-nano-pro", {}),
        ("anthropic:claude-opus-4-10", {}),
        ("gemini:gemini-2.5-pro-max", {}),
        ("qwen:qwen-plus-character", {}),
        ("qwen:qwen3-max-2025-09-23", {}),
        ("qwen:qwen-plus", {"base_url": "https://dashscope-us.aliyuncs.com/compatible-mode/v1"}),
        ("doubao:ep-20260101-abcde", {}),
        ("siliconflow:Qwen/Qwen3-8B", {}),
        ("ollama:gpt-oss:120b-cloud", {}),
        ("openai:gpt-5", {"service_tier": "priority"}),
        ("openrouter:openai/gpt-4o-mini", {"models": ["openai/gpt-4o"]}),
        ("gpt-5", {"base_url": "http://127.0.0.1:8000/v1"}),
    ],
)
def test_no_price_is_guessed(name, options):
    assert info(name, **options).rates == ()


def test_a_ceiling_on_an_unknown_price_is_refused(provider):
    agent = Agent(provider.model("qwen:qwen-plus-character", price=None))
    with pytest.raises(SetupError, match="price="):
        agent.run("Go", max_cost_cents=5)
    assert not provider.requests


def test_a_server_of_your_own_is_free():
    assert [dollars(f"{name}:m", 9, 9) for name in ("ollama", "vllm", "lmstudio")] == [0, 0, 0]


def test_a_listed_window_does_not_refuse_a_prompt_that_fits(provider):
    provider.say("Read.")
    agent = Agent(provider.model("deepseek:deepseek-chat", price=None))  # listed with 64,000
    assert agent.run("word " * 70_000).answer == "Read."


@pytest.mark.parametrize(
    ("name", "reasoning", "total", "output"),
    [
        ("xai:m", 50, None, 150),
        ("xai:m", 50, 1150, 150),
        ("deepseek:m", 50, None, 100),
        ("test", 500, None, 600),
        ("gemini:m", None, 1600, 600),
    ],
)
def test_reasoning_is_billed_once(provider, go, name, reasoning, total, output):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": total}
    details = {"completion_tokens_details": {"reasoning_tokens": reasoning}}
    provider.say(Say("Hi", usage=usage | details))
    result = go(Agent(provider.model(name, price=(0, 10))))
    assert result.cost_cents == pytest.approx(output / 1000)


@pytest.mark.parametrize(
    "usage", [{"prompt_tokens": 5}, {"prompt_tokens": -9000, "completion_tokens": 1}]
)
def test_an_impossible_bill_is_replaced_by_an_estimate(provider, usage):
    provider.say(Say("word " * 100, usage=usage))
    spent = Agent(provider.model()).run("Go").usage
    assert spent.input_tokens > 100 and 100 <= spent.output_tokens < 1000
