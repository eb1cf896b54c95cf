"""What a provider's error is taken to mean, and what is sent after it."""

import json

import pytest
from formats import Server
from provider import Say, call, error

from plainloop import Agent, Media, tool
from plainloop.models.errors import classify


def read(status, message, **more):
    return classify(status, json.dumps({"error": {"message": message, **more}}).encode())


@pytest.mark.parametrize(
    ("status", "message", "more", "window"),
    [
        (400, "This model's maximum context length is 131,072 tokens.", {}, 131_072),
        (400, "the request exceeds the available context size", {"n_ctx": 4096}, 4096),
        (413, "Request body too large for m. Max size: 8000 tokens.", {}, 8000),
        (422, "`inputs` tokens + `max_new_tokens` must be <= 4096. Given: 208", {}, 4096),
        (503, "prompt is too long: 9000 tokens > 8000 maximum", {}, 8000),
        (502, "Your input exceeds the context window of this model.", {}, None),
        (400, "max_tokens must be at least 1, got -912.", {}, None),
        (400, "tokens in request more than max tokens allowed", {}, None),
        (400, "입력 토큰 수가 한도를 초과했습니다", {}, None),
    ],
)
def test_an_overflow_and_its_window(status, message, more, window):
    failure = read(status, message, **more)
    assert (failure.kind, failure.window) == ("overflow", window)


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (400, "Invalid 'prompt_cache_key': string too long.", "fatal"),
        (400, "Invalid 'input[5].call_id': string too long.", "fatal"),
        (422, "seed: Input should be less than or equal to 100", "fatal"),
        (429, "Rate limit reached: reduce the length of the messages, or wait.", "transient"),
        (429, "Rate limit exceeded: free-models-per-day.", "fatal"),
        (429, "Your team has reached its monthly spending limit.", "fatal"),
        (429, "Budget has been exceeded! Current cost: 10, Max budget: 9", "fatal"),
        (429, "Too fast for the moderation service.", "transient"),
        (200, "Too many requests, the message queue is full", "transient"),
        (200, "Network connection lost.", "transient"),
        (498, "Flex tier capacity exceeded", "transient"),
    ],
)
def test_errors_that_look_like_others(status, message, kind):
    assert read(status, message).kind == kind


@pytest.mark.parametrize("code", ["tool_use_failed", "output_parse_failed"])
def test_the_models_words_in_an_error_do_not_decide_it(code):
    quoted = 'Say "insufficient balance", or "maximum context length".'
    assert read(400, "Failed.", code=code, failed_generation=quoted).kind == "transient"


@pytest.mark.parametrize(
    ("words", "wait"),
    [("try again in 820ms", 0.82), ("Try again in 1m30.5s", 90.5), ("retry after 20 seconds", 20)],
)
def test_a_wait_that_is_stated_in_words(words, wait):
    assert read(429, words).retry_after == wait


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"message": "", "code": "CAUSE"}},
        {"error": {"message": "Failed"}, "detail": "CAUSE"},
        {"error": {"message": "Failed", "details": {"why": "CAUSE"}}},
        {"error": {"message": "Failed", "param": {"error": "CAUSE"}}},
        {"error": {"message": "Failed", "inner_error": {"code": "CAUSE"}}},
        {"error": "Bad Request", "detail": "CAUSE"},
        {"error": "invalid_token", "error_description": "CAUSE"},
        {"message": "Failed", "errors": [{"message": "CAUSE"}]},
        {"detail": [{"input": "word " * 500, "msg": "CAUSE"}]},
    ],
)
def test_the_cause_is_shown_wherever_it_stands(body):
    assert "CAUSE" in str(classify(400, json.dumps(body).encode()))


@pytest.mark.parametrize(
    ("status", "refusal"),
    [
        (402, "Add credits or use fewer max_tokens. You asked 8192, but can only afford 3000."),
        (400, "The maximum tokens you requested exceeds the model limit of 3000."),
        (400, "too many tokens: max tokens must be less than or equal to 3000 - received 8192."),
        (400, "Requests with max_tokens > 3000 must have stream=true"),
        (400, "max_tokens=8192 cannot be greater than max_model_len=3000."),
        (400, "field MaxTokens invalid, should be in [1, 3000]"),
        (400, "max_tokens must be between 1 and 3000"),
    ],
)
def test_a_cap_is_lowered_in_any_wording(provider, status, refusal):
    provider.say(error(status, refusal), "Done.")
    assert Agent(provider.model(retries=0)).run("Go").answer == "Done."
    assert provider.requests[1]["max_tokens"] == 3000


@pytest.mark.parametrize(
    ("refusal", "is_mended"),
    [
        ("This model doesn't support tool use.", lambda sent: "tools" not in sent),
        ("`tool calling` is not supported with this model", lambda sent: "tools" not in sent),
        ("Function calling is not enabled for m", lambda sent: "tools" not in sent),
        ("m does not support this tool_choice", lambda sent: "tools" in sent),
        (
            "'role' does not support 'system' with this model",
            lambda sent: "system" not in roles(sent),
        ),
        ("Tool call IDs should have length 9", lambda sent: len(made(sent)["id"]) == 9),
        ("The call is missing a thought_signature", lambda sent: "extra_content" in made(sent)),
        (
            "The `reasoning_content` in the thinking mode must be passed back.",
            lambda sent: sent["messages"][2]["reasoning_content"] == " ",
        ),
        (
            "'messages.2': property 'reasoning' is unsupported",
            lambda sent: "reasoning" not in sent["messages"][2],
        ),
    ],
)
def test_a_server_under_another_name_teaches_its_rules(provider, shop, refusal, is_mended):
    first = Say(None, [call("lookup", order_id="A")], extra={"reasoning": "Hm."})
    provider.say(first, error(400, refusal), "Done.")
    assert shop.agent(model=provider.model(retries=0)).run("Go").answer == "Done."
    assert is_mended(provider.requests[2])


def roles(request):
    return [message["role"] for message in request["messages"]]


def made(request):
    return request["messages"][2]["tool_calls"][0]


def test_a_cap_goes_back_to_its_older_name(provider):
    provider.say(error(400, "Unrecognized request argument supplied: max_completion_tokens"), "Hi")
    assert Agent(provider.model("groq:m")).run("Go").answer == "Hi"
    assert provider.requests[1]["max_tokens"] == 8192


@pytest.mark.parametrize("format", ["chat", "responses", "messages"])
@pytest.mark.parametrize(
    ("mime", "status", "refusal"),
    [
        ("image/png", 500, "this model is missing data required for image input"),
        ("image/png", 400, "unknown variant `image_url`, expected `text` or `file`"),
        ("application/pdf", 400, "Unknown part type: file"),
        ("application/pdf", 400, "Model only support text input"),
    ],
)
def test_a_file_that_is_refused_becomes_a_note(format, mime, status, refusal):
    @tool(read_only=True)
    def fetch() -> Media:
        """Fetch."""
        return Media(b"data", mime)

    with Server(format) as server:
        server.say(call("fetch"), error(status, refusal), "Done.")
        assert Agent(server.model(retries=0), tools=[fetch]).run("Go").answer == "Done."
    assert b"cannot be shown" in server.bodies[2]


def test_an_error_teaches_nothing_about_files_that_were_not_sent(provider):
    provider.say(error(400, "Provisioned throughput is not supported."))
    assert "Provisioned" in Agent(provider.model()).run("Go").summary
    assert len(provider.requests) == 1
