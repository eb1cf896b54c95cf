"""The provider table: addresses, keys, caps and quirks. Only loopback is ever contacted."""

import json
import re

import pytest
from formats import Server, Turn
from provider import Raw, Say, call, delta, error, sse

from plainloop import Agent, Media, Model, SetupError, Tool, tool
from plainloop.models.errors import classify
from plainloop.models.providers import ALIASES, PROVIDERS, resolve

MT, MCT = "max_tokens", "max_completion_tokens"
LOOKUP = call("lookup", order_id="A")
HOSTED = [name for name, row in PROVIDERS.items() if row.key_variables and row.base_url]


def sent(provider, name, stream=False, **options):
    """The request for a plain question."""
    provider.say("Hi")
    agent = Agent(provider.model(name, **options))
    result = list(agent.stream("Go"))[-1].result if stream else agent.run("Go")
    assert result.answer == "Hi"
    return provider.requests[-1]


@pytest.mark.parametrize("prefix", HOSTED)
def test_a_key_in_the_environment_goes_only_to_its_provider(prefix, monkeypatch):
    row, name = PROVIDERS[prefix], f"{prefix}:m"
    with pytest.raises(SetupError, match=row.key_variables[0]):
        resolve(name)
    monkeypatch.setenv(row.key_variables[0], " sk-own-key\n")
    home = resolve(name)
    assert (home.key, home.model, str(home.url)) == ("sk-own-key", "m", row.base_url)
    assert "sk-own-key" not in repr(home)
    host = home.url.host
    for url in (f"http://{host}", f"https://{host}:8443", f"https://{host}.test", "https://x.test"):
        assert resolve(name, url).key is None
    assert resolve("m", row.base_url).key is None
    assert resolve(name, "https://x.test", "given").key == "given"


def test_an_azure_key_goes_only_to_its_resource(monkeypatch):
    monkeypatch.delenv("AZURE_OPENAI_ENDPOINT", raising=False)
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "azure-key")
    with pytest.raises(SetupError, match="AZURE_OPENAI_ENDPOINT"):
        resolve("azure:d")
    assert resolve("azure:d", "https://mine.openai.azure.com").key == "azure-key"
    assert resolve("azure:d", "https://notopenai.azure.com").key is None
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://mine.openai.azure.com/")
    assert str(resolve("azure:d").url) == "https://mine.openai.azure.com/openai/v1"
    assert resolve("azure:d").key == "azure-key"
    with pytest.raises(SetupError, match="api_key="):
        resolve("azure:d", "https://theirs.openai.azure.com")


def test_a_server_on_loopback_gets_no_key_from_the_environment(provider, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", "sk-own-key")
    sent(provider, "deepseek:deepseek-chat")
    assert provider.headers[0]["Authorization"] is None


@pytest.mark.parametrize(
    "options",
    [{"max_tokens": 9}, {"extra_body": {"n": 2}}, {"extra_headers": {"a": 1}}, {"seed": object()}],
)
def test_options_that_cannot_be_sent(options):
    with pytest.raises(SetupError):
        Model("openai:m", **options)


def test_names():
    assert set(ALIASES.values()) <= set(PROVIDERS)
    assert resolve("LLaMA.cpp:a").url == resolve("llama_cpp:a").url == resolve("llamacpp:a").url
    assert resolve("ollama:qwen3:8b").model == "qwen3:8b"
    assert resolve("llama3:8b", "http://127.0.0.1/v1").model == "llama3:8b"
    assert resolve("ollama:a", "http://127.0.0.1:11434").url.path == "/v1"
    assert resolve("m", "https://api.mistral.ai/v1").provider.call_id
    for wrong in ("gpt-5", "opnai:gpt-5", "openai:", ""):
        with pytest.raises(SetupError, match="provider:model"):
            Model(wrong)


@pytest.mark.parametrize(
    ("name", "caps"),
    [
        *((f"{p}:m", {MT: 1000}) for p in ("deepseek", "kimi", "glm", "gemini", "openrouter")),
        *((f"{p}:m", {MT: 1000}) for p in ("mistral", "ollama", "vllm", "llamacpp", "lmstudio")),
        *((f"{p}:m", {MCT: 1000}) for p in ("azure", "groq", "xai", "doubao", "minimax")),
        ("doubao:doubao-1-5-pro-32k-250115", {MT: 1000}),
        ("qwen:qwen-plus", {MT: 1000}),
        ("qwen:qwen3-30b-a3b-instruct-2507", {MT: 1000}),
        ("qwen:qwen3.7-plus", {MCT: 1000}),
        ("qwen:qwen3-32b", {MT: 500, "thinking_budget": 500}),
        ("siliconflow:deepseek-ai/DeepSeek-R1", {MT: 500, "thinking_budget": 500}),
    ],
)
def test_the_cap_has_the_name_that_the_model_obeys(provider, name, caps):
    request = sent(provider, name, max_output=1000)
    assert {key: request[key] for key in (MT, MCT, "thinking_budget") if key in request} == caps


@pytest.mark.parametrize(("budget", "caps"), [(300, (700, 300)), (5000, (500, 500))])
def test_qwen_thinks_only_in_a_stream_and_inside_the_cap(provider, budget, caps):
    assert "stream" not in sent(provider, "qwen:qwen-plus")
    options = {"extra_body": {"enable_thinking": True}, "thinking_budget": budget}
    request = sent(provider, "qwen:qwen-plus", max_output=1000, **options)
    assert request["stream"] and request["parallel_tool_calls"] is True
    assert (request[MT], request["thinking_budget"]) == caps


@pytest.mark.parametrize("prefix", ["mistral", "glm", "deepseek"])
def test_stream_options_go_where_they_are_accepted(provider, prefix):
    assert ("stream_options" in sent(provider, f"{prefix}:m", True)) == (prefix == "deepseek")


def test_mistral_gets_its_ids_and_its_order_of_roles(provider, shop, go):
    @tool(read_only=True)
    def plot() -> Media:
        """Draw."""
        return Media(b"png", "image/png")

    provider.say(call("plot", id="Ab3456789"), lambda request: LOOKUP)
    assert go(shop.agent(plot, model=provider.model("mistral:m"))).reason == "repeating"
    messages = provider.requests[-1]["messages"]
    ids = [message["tool_call_id"] for message in messages if message["role"] == "tool"]
    assert ids[0] == "Ab3456789" and all(re.fullmatch("[A-Za-z0-9]{9}", one) for one in ids)
    roles = " ".join(message["role"] for message in messages)
    assert roles.count("user") == 4 and "tool user" not in roles


def test_mistrals_thinking_chunks_go_back(provider, shop):
    def thought(text):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}

    made = {"id": "a", "function": {"name": "lookup", "arguments": {"order_id": "A"}}}
    pieces = [delta(content=[thought("a")]), delta(content=[thought("b") | {"signature": "s"}])]
    provider.say(sse(*pieces, delta("tool_calls", tool_calls=[made])), "Done.")
    assert shop.agent(model=provider.model("mistral:m")).run("Go").answer == "Done."
    assert provider.requests[1]["messages"][2]["content"] == [thought("ab") | {"signature": "s"}]


def test_gemini_gets_its_signatures_and_a_stand_in_for_foreign_calls(provider, shop):
    own = {"google": {"thought_signature": "sig"}}
    made = {"function": {"name": "lookup", "arguments": '{"order_id":"B"}'}, "extra_content": own}
    provider.say(LOOKUP, error(401, "No."), sse(delta("stop", tool_calls=[made])), "Done.")
    model = provider.model(fallback=provider.model("gemini:m"))
    assert shop.agent(model=model).run("Go").answer == "Done."
    calls = [c for m in provider.requests[-1]["messages"] for c in m.get("tool_calls", [])]
    signatures = [c["extra_content"]["google"]["thought_signature"] for c in calls]
    assert signatures == ["skip_thought_signature_validator", "sig"]


@pytest.mark.parametrize(("name", "blank"), [("deepseek:m", ""), ("kimi:kimi-k2.5", " ")])
def test_reasoning_content_is_never_missing(provider, shop, go, name, blank):
    thinking = Say(None, [call("lookup", order_id="B")], extra={"reasoning_content": "想"})
    provider.say(LOOKUP, thinking, "Done.")
    go(shop.agent(model=provider.model(name)))
    turns = [m for m in provider.requests[-1]["messages"] if m["role"] == "assistant"]
    assert [turn["reasoning_content"] for turn in turns] == [blank, "想"]


def test_openrouters_streamed_reasoning_is_joined_and_claude_is_cached(provider, shop):
    start = {"type": "reasoning.text", "index": 0}
    pieces = [start | {"text": "a"}, start | {"text": "b"}, start | {"signature": "s"}]
    made = {"id": "a", "function": {"name": "lookup", "arguments": '{"order_id":"A"}'}}
    deltas = [delta(reasoning_details=[piece]) for piece in pieces]
    provider.say(sse(*deltas, delta("tool_calls", tool_calls=[made])), "Done.")
    shop.agent(model=provider.model("openrouter:anthropic/claude-sonnet-4.5")).run("Go")
    request = provider.requests[1]
    assert request["messages"][2]["reasoning_details"] == [start | {"text": "ab", "signature": "s"}]
    assert request["cache_control"] == {"type": "ephemeral"}


def test_schemas_are_simplified_for_gemini(provider):
    fields = {
        "type": {"type": ["string", "null"]},
        "n": {"type": "integer", "anyOf": [{"minimum": 1}]},
    }
    find = Tool("find", "Find.", {"type": "object", "properties": fields}, lambda **_: "")
    provider.say("Hi")
    Agent(provider.model("gemini:m"), tools=[find]).run("Go")
    assert provider.requests[0]["tools"][0]["function"]["parameters"]["properties"] == {
        "type": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "n": {"anyOf": [{"type": "integer", "minimum": 1}]},
    }


def test_json_object_mode_where_there_is_no_schema_mode(provider):
    provider.say('{"a": "x"}', '{"a": 1}')
    assert Agent(provider.model("deepseek:m"), output=dict[str, int]).run("Go").answer == {"a": 1}
    formats = [request.get("response_format") for request in provider.requests]
    assert formats == [None, {"type": "json_object"}]


@pytest.mark.parametrize(
    ("kind", "texts"), [(dict[str, int], ["I will look.", "{}"]), (list[dict], ["{}", "[]"])]
)
def test_tools_stay_listed_unless_json_can_be_mended(provider, shop, kind, texts):
    provider.say(*texts)
    assert shop.agent(output=kind).run("Go").outcome == "done"
    assert provider.requests[1]["tools"] and "response_format" not in provider.requests[1]


def test_prompted_calls_are_not_ruled_out_by_an_output_schema(provider, shop):
    provider.say('{"a": 1}')
    shop.agent(model=provider.model(tool_mode="prompted"), output=dict[str, int]).run("Go")
    assert "response_format" not in provider.requests[0]


def test_a_pdf_for_a_provider_that_takes_none(provider):
    result = Agent(provider.model("qwen:m")).run(["Read", Media(b"%PDF", "application/pdf")])
    assert "takes no PDF" in result.summary and not provider.requests


def test_a_fixed_temperature_is_left_out_with_a_warning(provider, caplog):
    assert "temperature" not in sent(provider, "kimi:kimi-k2.5", temperature=0)
    assert "takes no temperature" in caplog.text


@pytest.mark.parametrize(
    ("refusal", "field"),
    [
        ("'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.", MT),
        ("Unsupported value: 'temperature' does not support 0 with this model.", "temperature"),
        ("Unknown field: stream_options", "stream_options"),
    ],
)
def test_a_refusal_teaches_its_own_conversation(provider, refusal, field):
    provider.say(error(400, refusal), "One", "Two", "Three")
    agent = Agent(provider.model(temperature=0, retries=0))
    answers = [list(agent.stream("Go", thread=thread))[-1].result.answer for thread in "aab"]
    assert answers == ["One", "Two", "Three"]
    assert [field in request for request in provider.requests] == [True, False, False, True]


def test_a_gateway_shows_the_error_that_it_passes_on(provider):
    inner = json.dumps({"error": {"message": "The real cause."}})
    provider.say(error(403, "Provider returned error", metadata={"raw": inner}))
    summary = Agent(provider.model("openrouter:a/b")).run("Go").summary
    assert "Provider returned error: The real cause." in summary


def test_an_error_page_and_an_errors_details_give_the_cause(provider):
    page = f"<html><style>{'p{margin:0}' * 300}</style><p>The real cause.</p></html>"
    details = [{"fieldViolations": [{"description": "The real cause."}]}]
    for refusal in (Raw([page.encode()], status=403), error(400, "Invalid.", details=details)):
        provider.say(refusal)
        assert "The real cause." in Agent(provider.model()).run("Go").summary


def test_a_retired_model_names_its_successor(provider):
    provider.say(error(400, "Model Not Exist"))
    summary = Agent(provider.model("deepseek:deepseek-chat")).run("Go").summary
    assert "retired from 2026-07-24: use deepseek-flash" in summary


@pytest.mark.parametrize(
    ("status", "message", "blames_prompt"),
    [
        (400, "The image could not be read.", True),
        (403, "Your input was flagged by moderation.", True),
        (401, "No.", False),
        (400, "API key not valid.", False),
        (400, "The model `m` does not exist.", False),
        (429, "Insufficient balance.", False),
    ],
)
def test_an_error_says_whether_another_prompt_could_help(status, message, blames_prompt):
    body = json.dumps({"error": {"message": message}}).encode()
    assert classify(status, body).blames_prompt is blames_prompt


def test_bedrock_and_vertex_are_found_from_the_environment(monkeypatch):
    for variable in ("AWS_REGION", "AWS_DEFAULT_REGION", "GOOGLE_CLOUD_LOCATION"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "bedrock-key")
    with pytest.raises(SetupError, match="AWS_REGION"):
        resolve("bedrock:m")
    assert resolve("bedrock:m", "https://bedrock-runtime.s3.amazonaws.com").key is None
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    _, url, _, key = resolve("bedrock:m")
    assert (url.host, url.path, key) == (
        "bedrock-runtime.eu-west-1.amazonaws.com",
        "/openai/v1",
        "bedrock-key",
    )

    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "shop")
    assert resolve("vertex:m", api_key=str).url.host == "aiplatform.googleapis.com"
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", "europe-west4")
    url = resolve("vertex:m", api_key=str).url
    assert url.host == "europe-west4-aiplatform.googleapis.com"
    assert url.path == "/v1/projects/shop/locations/europe-west4/endpoints/openapi"


def test_an_azure_deployment_moves_to_responses_when_chat_refuses_tools():
    with Server("responses") as server:
        server.check = lambda request: None
        server.say(error(400, "Function tools with reasoning_effort are not supported"), Turn("Hi"))
        model = server.model("azure:prod", base_url=server.url.removesuffix("/v1"), api_key="k")
        assert Agent(model).run("Go").answer == "Hi"
    assert server.paths == ["/openai/v1/chat/completions", "/openai/v1/responses"]
    assert server.headers[1]["api-key"] == "k"


QUOTA = "You exceeded your current quota."
SPENT = {"details": {"error_code": "enforced_spend_limit_reached"}}


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (429, {"error": {"code": "rate_limit_exceeded"}}, "transient"),
        (429, {"error": {"type": "insufficient_quota"}}, "fatal"),
        (429, {"error": {"code": "insufficient_quota", "message": "x#token-limit"}}, "transient"),
        (429, [{"error": {"message": f"{QUOTA} Please retry in 3.5s"}}], "transient"),
        (429, [{"error": {"message": f"{QUOTA} limit: 0. Please retry in 3s"}}], "fatal"),
        (429, [{"error": {"message": f"{QUOTA} Retry in 3s", "id": "RequestsPerDay"}}], "fatal"),
        (529, {"error": {"type": "overloaded_error"}}, "transient"),
        (429, {"error": {"type": "rate_limit_error"} | SPENT}, "fatal"),
        (429, {"error": {"message": "suspended due to insufficient balance"}}, "fatal"),
        (429, {"error": {"code": "1113", "message": "欠费"}}, "fatal"),
        (429, {"error": {"code": "1302"}}, "transient"),
        (500, {"error": {"message": "insufficient balance (1008)"}}, "fatal"),
        (402, {"error": {"message": "Pay"}}, "fatal"),
        (200, {"error": {"code": 502, "message": "Upstream"}}, "transient"),
        (400, {"error": {"code": "tool_use_failed"}}, "transient"),
        (422, {"message": {"detail": ["extra_forbidden"]}}, "fatal"),
        (400, {"error": {"code": "1261", "message": "Prompt 超长"}}, "overflow"),
        (400, {"message": "Your input exceeds the context window of this model."}, "overflow"),
        (500, {"message": "the request exceeds the available context size"}, "overflow"),
    ],
)
def test_the_body_decides(status, body, kind):
    assert classify(status, json.dumps(body).encode()).kind == kind


@pytest.mark.parametrize(
    "message",
    [
        "prompt is too long: 210000 tokens > 200000 maximum",
        "input length and `max_tokens` exceed context limit: 199000 + 8192 > 200000",
        "This model's maximum context length is 200000 tokens.",
        "Range of input length should be [1, 200000]",
        "Prompt contains 300000 tokens, too large for model with 200000 maximum context length",
    ],
)
def test_an_overflow_gives_the_window(message):
    failure = classify(400, json.dumps({"error": {"message": message}}).encode())
    assert (failure.kind, failure.window) == ("overflow", 200_000)


def test_headers_say_whether_and_when_to_retry():
    assert classify(503, b"", {"x-should-retry": "false"}).kind == "fatal"
    assert classify(402, b"", {"retry-after": "1.5"}).kind == "transient"
    assert classify(429, b"", {"retry-after-ms": "250", "retry-after": "1"}).retry_after == 0.25
    assert classify(429, b"", {"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}).retry_after == 0


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("name", None),
        ("api_key", 12345678),
        ("base_url", 8000),
        ("timeout", "30"),
        ("retries", None),
        ("max_output", 100.5),
        ("context_window", 0),
        ("tool_mode", "json"),
        ("fallback", ["openai:a", "openai:b"]),
        ("extra_body", "{}"),
        ("cache_control", "1h"),
    ],
)
def test_a_wrong_setting_is_named(option, value):
    with pytest.raises(SetupError, match=f"{option} must be"):
        Model(**{"name": "anthropic:m", option: value})


def test_a_thinking_budget_stays_within_the_cap_whatever_the_models_name(provider):
    request = sent(provider, "siliconflow:m-instruct", thinking_budget=9000, max_output=1000)
    assert request[MT] + request["thinking_budget"] == 1000
