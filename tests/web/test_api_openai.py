"""The agent as a model, through the official client."""

# ruff: noqa: F811  (the imported fixtures)

import openai
import pytest
from provider import Say, call, delta, sse
from served import CHAT_TOKEN, TOKEN, serve  # noqa: F401

from plainloop import StoreError

HELLO = [{"role": "user", "content": "Hello."}]


def client_of(api, key=TOKEN):
    return openai.OpenAI(base_url=f"{api.url}/v1", api_key=key)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(request):
    def answer(api, messages=HELLO, key=TOKEN, **options):
        with client_of(api, key) as client:
            options |= {"model": "agent", "messages": messages}
            if request.param:
                usage = {"include_usage": True}
                with client.chat.completions.stream(**options, stream_options=usage) as stream:
                    completion = stream.get_final_completion()
            else:
                completion = client.chat.completions.create(**options)
        assert completion.choices[0].finish_reason == "stop" and completion.usage.total_tokens
        return completion

    return answer


def test_an_answer_after_half_a_thought_comes_once(serve, shop, provider, ask):
    pieces = [delta(content=text) for text in ("Hm.\n", "</think>\n\n", "It is 149.")]
    provider.say(sse(*pieces, delta("stop")))
    assert ask(serve(shop.agent())).choices[0].message.content.count("It is 149.") == 1


def test_a_conversation_with_a_system_message(serve, shop, provider, ask):
    provider.say(call("lookup", order_id="A"), "订单金额是 149 元。")
    messages = [
        {"role": "system", "content": "Answer in Chinese."},
        {"role": "user", "content": "My order is A."},
        {"role": "assistant", "content": "Noted."},
        {"role": "user", "content": [{"type": "text", "text": "How much?"}]},
    ]
    api = serve(agent := shop.agent())
    completion = ask(api, messages, CHAT_TOKEN, user="u1", temperature=0.2, max_tokens=10**9)
    assert completion.choices[0].message.content == "订单金额是 149 元。"
    system, *rest = provider.requests[0]["messages"]
    assert "Answer in Chinese." in system["content"] and "Red lines" in system["content"]
    assert [message["content"] for message in rest] == ["My order is A.", "Noted.", "How much?"]
    [run] = agent.runs()
    assert (run.user, run.tokens) == ("u1", completion.usage.total_tokens)


@pytest.mark.parametrize(
    "reply",
    [call("escalate", reason="the ledger is down"), call("refund", order_id="ledger", amount=1)],
)
def test_only_a_notice_goes_out_when_a_person_is_needed(serve, shop, provider, ask, reply):
    provider.say(reply)
    completion = ask(serve(agent := shop.agent(approve_writes=True)))
    assert completion.choices[0].message.content == str(agent.result(agent.runs()[0].id))
    assert "ledger" not in completion.model_dump_json() and not shop.refunds


@pytest.mark.parametrize(
    "script",
    [
        [sse(delta(content="It is "), drop=True), "It is done."],
        [Say("It is ", finish="length"), "done."],
        [Say("It is ", finish="length"), "It is done."],
    ],
    ids=["retried", "continued", "restarted"],
)
def test_text_is_not_said_twice(serve, shop, provider, ask, script):
    provider.say(*script)
    assert ask(serve(shop.agent())).choices[0].message.content == "It is done."


def test_only_valid_structured_output_goes_out(serve, shop, provider, ask):
    provider.say('{"amount": "much"}', '{"amount": 149}')
    completion = ask(serve(shop.agent(output=dict[str, int])))
    assert completion.choices[0].message.content == '{"amount": 149}'


def test_text_comes_in_pieces(serve, shop, provider):
    provider.say(Say("Let me look.", [call("lookup", order_id="A")]), "It costs 149.")
    with client_of(serve(shop.agent())) as client:
        chunks = client.chat.completions.create(model="agent", messages=HELLO, stream=True)
        pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert "".join(pieces) == "Let me look.\n\nIt costs 149." and len(pieces) > 6


def test_models_and_refusals(serve, shop):
    api = serve(shop.agent(name="客服/1"))
    with client_of(api) as client, client_of(api, "wrong") as stranger:
        assert [model.id for model in client.models.list()] == ["客服/1"]
        assert client.models.retrieve("客服/1").id == "客服/1"
        with pytest.raises(openai.AuthenticationError):
            stranger.models.list()
        with pytest.raises(openai.NotFoundError, match="客服"):
            client.chat.completions.create(model="gpt-5", messages=HELLO)
        for wrong in ({"messages": []}, {"messages": [{"role": "system"}]}, {"n": 2}):
            with pytest.raises(openai.BadRequestError):
                client.chat.completions.create(**{"model": "客服/1", "messages": HELLO} | wrong)


def test_the_client_does_not_repeat_a_run_when_the_server_fails(serve, shop, provider, monkeypatch):
    def fail(*_):
        raise StoreError("/private/path is full.")

    provider.say(call("refund", order_id="A", amount=1), "Done.")
    monkeypatch.setattr("plainloop.service.service.result_of", fail)
    with (
        client_of(serve(shop.agent())) as client,
        pytest.raises(openai.InternalServerError) as caught,
    ):
        client.chat.completions.create(model="agent", messages=HELLO)
    assert len(shop.refunds) == 1 and "private" not in str(caught.value)
