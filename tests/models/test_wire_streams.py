"""Reading replies: cut at any byte, in the spellings of real servers, and as the SDKs read them."""

import asyncio
import itertools
import json

import pytest
from formats import MODELS, RESPOND, Server, Turn, named_events
from hypothesis import given, settings
from hypothesis import strategies as st
from provider import Raw, Say, call, delta, sse

from plainloop import Agent
from plainloop._util.sse import EventParser
from plainloop.messages import Message, Request, parsed
from plainloop.models.formats.anthropic import MessagesWire
from plainloop.models.formats.chat import ChatWire
from plainloop.models.formats.markup import TextFilter, split_thinking
from plainloop.models.formats.responses import ResponsesWire
from plainloop.models.providers import resolve

WIRES = {"chat": ChatWire, "responses": ResponsesWire, "messages": MessagesWire}
TURN = Turn("好的 👍\u2028\n", [call("find", q="北京", id="a"), call("now", id="b")], "想一想")
HELLO = [{"role": "user", "content": "Hello"}]

texts = st.text(st.sampled_from('a 好👍\n\r"\\:{}\u2028\x85'), max_size=12)
turns = st.builds(
    Turn,
    texts,
    st.lists(texts, max_size=3).map(
        lambda qs: [call("f", q=q, id=f"c{i}") for i, q in enumerate(qs)]
    ),
    texts,
)


def read(format, chunks):
    wire = WIRES[format](resolve("m", "http://127.0.0.1"), 1, {})
    streamed, parser = [], EventParser()
    reader = wire.reader(streamed.append)
    for chunk in chunks:
        for data in parser.feed(chunk):
            reader.event(data)
    return reader.reply(), "".join(streamed)


def stream_of(format, turn):
    return b"".join(RESPOND[format](turn, {"stream": True, "model": "m"}).chunks)


def calls_of(reply):
    return [(made.id, made.name, json.loads(made.unparsed)) for made in reply.calls]


def ask(server, stream):
    async def once():
        request = Request("Be brief.", [Message("user", "Hello")])
        return await server.model().complete(request, (lambda text: None) if stream else None)

    return asyncio.run(once())


@pytest.mark.parametrize("format", MODELS)
@settings(max_examples=40)
@given(turn=turns, newline=st.sampled_from([b"\n", b"\r\n", b"\r"]), data=st.data())
def test_any_stream_cut_anywhere(format, turn, newline, data):
    clean = stream_of(format, turn)
    sent = b"\xef\xbb\xbf" + clean.replace(b"\n\n", b"\n\n: keep-alive\n\n").replace(b"\n", newline)
    # A fixed range, since the ids in a stream, and so its length, differ from one try to the next.
    cuts = sorted(n % len(sent) for n in data.draw(st.lists(st.integers(0, 9999), max_size=30)))
    reply, streamed = read(format, [sent[a:b] for a, b in itertools.pairwise([0, *cuts, None])])
    assert reply == read(format, [clean])[0] and reply.text == streamed == turn.text
    assert calls_of(reply) == [(c["id"], "f", json.loads(c["arguments"])) for c in turn.calls]


@pytest.mark.parametrize("format", MODELS)
def test_a_stream_byte_by_byte_and_ended_at_every_byte(format):
    sent = stream_of(format, TURN)
    full, _ = read(format, [sent[i : i + 1] for i in range(len(sent))])
    assert full.text == TURN.text and len(full.calls) == 2
    for end in range(len(sent)):
        reply, _ = read(format, [sent[:end]])
        assert reply is None or reply.replace(usage=full.usage) == full


def piece(name=None, arguments=None, **more):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **more}])


X, Y = '{"q":"x"}', '{"q":"y"}'
SPELLINGS = {
    "one index": [piece("find", X, index=0, id="a"), piece("find", Y, index=0, id="b")],
    "no index": [piece("find", X[:4], id="a"), piece(None, X[4:]), piece("find", Y, id="b")],
    "from index 1": [piece("find", X, index=1, id="a"), piece("find", Y, index=2, id="b")],
    "no id": [piece("find", X, index=0), piece("find", Y, index=0)],
    "one id": [piece("find", X, index=0, id="a"), piece("find", Y, index=1, id="a")],
    "one id and one index": [piece("find", X, index=0, id="a"), piece("find", Y, index=0, id="a")],
    "empty ids": [
        piece("find", X[:4], index=0, id="a"),
        piece("", X[4:], index=0, id=""),
        piece("find", Y, index=1, id="b"),
    ],
    "repeated id and name": [
        piece("find", text, index=index, id=str(index))
        for index, text in [(0, X[:4]), (0, X[4:]), (0, ""), (1, Y)]
    ],
    "a name in pieces": [
        piece("fi", "", index=0, id="a"),
        piece("nd", X, index=0),
        piece("find", Y, index=1, id="b"),
    ],
    "interleaved": [
        piece("find", X[:4], index=0, id="a"),
        piece("find", Y[:4], index=1, id="b"),
        piece(None, X[4:], index=0),
        piece(None, Y[4:], index=1),
    ],
    "objects": [piece("find", {"q": "x"}, id="a"), piece("find", {"q": "y"}, id="b")],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_two_calls_in_every_spelling(spelling):
    reply, _ = read("chat", sse(*SPELLINGS[spelling], delta("stop")).chunks)
    assert [made[1:] for made in calls_of(reply)] == [("find", {"q": "x"}), ("find", {"q": "y"})]


A = {"index": 0, "id": "a"}
REPEATS = {
    "opens with an object": [piece("find", {}, **A), piece(None, X[:4]), piece(None, X[4:])],
    "opens with braces and the name": [piece("find", "{}", **A), piece("find", X, **A)],
    "closes with braces": [piece("find", X, **A), piece("find", "{}", **A)],
    "grows": [piece("find", X[:end], **A) for end in (2, 5, len(X))],
    "sums up": [piece("find", X[:4], **A), piece(None, X[4:], **A), piece(None, X, **A)],
    "twice": [piece("find", X, **A), piece("find", '{"q": "x"}', **A)],
    "twice without an id": [piece("find", X, index=0)] * 2,
    "again at a new index": [piece("find", X, **A), piece("find", X, index=1, id="a")],
    "a new index for each piece": [piece("find", X[:4], **A), piece(None, X[4:], index=1)],
    "a new id for each piece": [piece("find", X[:4], **A), piece("find", X[4:], index=0, id="b")],
    "opens with an empty string": [piece("find", '""', **A), piece(None, X, **A)],
    "opens twice": [piece("find", {}, **A), piece(None, "{ }"), piece(None, X)],
    "braces in the same piece": [piece("find", "{}" + X, **A)],
    "twice in one piece": [piece("find", X + X, **A)],
    "a new index and the name": [piece("find", X[:4], **A), piece("find", X[4:], index=1, id="a")],
    "drafts at other indexes": [
        piece("find", text, index=index, id="a") for index, text in enumerate(["", "{}", X[:4], X])
    ],
    "a blank call follows": [piece("find", X, **A), piece("", "", index=1, id="b")],
    "the name comes last": [piece(None, X, index=0), piece("find", "", **A)],
    "an index in quotes": [piece("find", X[:4], index="0"), piece(None, X[4:], index="0")],
    "the older form": [delta(function_call={"name": "find", "arguments": X})],
}


@pytest.mark.parametrize("spelling", REPEATS)
def test_one_call_however_a_stream_opens_or_repeats_it(spelling):
    reply, _ = read("chat", sse(*REPEATS[spelling], delta("stop")).chunks)
    assert [made[1:] for made in calls_of(reply)] == [("find", {"q": "x"})]


@pytest.mark.parametrize("pieces", [[X + Y], ["{}", X[:-1]], [X, X[:-1]]])
def test_arguments_that_are_in_doubt_stay_invalid(pieces):
    deltas = [piece("find", "", **A), *(piece(None, text) for text in pieces)]
    [made] = read("chat", sse(*deltas, delta("stop")).chunks)[0].calls
    assert parsed(made).unparsed


def block(index=0, id="a", **arguments):
    opening = {"type": "tool_use", "id": id, "name": "find", "input": arguments}
    return {"type": "content_block_start", "index": index, "content_block": opening}


def more(text, index=0):
    return {"type": "content_block_delta", "index": index, "delta": {"partial_json": text}}


@pytest.mark.parametrize(
    ("events", "values"),
    [
        ([block(), more("{}"), more(X)], "x"),
        ([block(), more(X[:4]), more(X[4:]), more(X)], "x"),
        ([block(q="x"), more("{}")], "x"),
        ([block(), block(1), more(X, 1)], "x"),
        ([block(), more(X), block(id="b"), more(Y)], "xy"),
        ([block(q="x"), block(id="b", q="y")], "xy"),
    ],
)
def test_the_calls_of_a_gateway_that_speaks_messages(events, values):
    reply, _ = read("messages", named_events(*events, {"type": "message_stop"}).chunks)
    assert [made[2] for made in calls_of(reply)] == [{"q": value} for value in values]


@pytest.mark.parametrize("place", range(4))
def test_responses_may_give_arguments_in_one_place_only(place):
    first, second, third, piece = (X if each == place else "" for each in range(4))
    item = {"type": "function_call", "id": "fc", "call_id": "a", "name": "find"}
    events = named_events(
        {"type": "response.function_call_arguments.delta", "item_id": "fc", "delta": piece},
        {"type": "response.function_call_arguments.done", "item_id": "fc", "arguments": first},
        {"type": "response.output_item.done", "item": item | {"arguments": second}},
        {"type": "response.completed", "response": {"output": [item | {"arguments": third}]}},
    )
    assert calls_of(read("responses", events.chunks)[0]) == [("a", "find", {"q": "x"})]


def test_a_character_that_is_cut_between_two_events_is_joined():
    halves = [json.dumps(delta(content=text)) for text in ("a\ud83d", "\udc4db")]
    reply, streamed = read("chat", sse(*halves, delta("stop")).chunks)
    assert reply.text == streamed == "a👍b"


@pytest.mark.parametrize("start", [b"\n", b": ping\n\n", b"data: null\n\n", b"data: ping\n\n"])
def test_a_stream_with_keep_alives_under_the_wrong_content_type(provider, shop, start):
    chunks = [start, *sse(delta("stop", content="好")).chunks]
    provider.say(Raw(chunks, headers={"Content-Type": "text/plain"}))
    assert shop.agent().run("Hi").answer == "好"


HALF = sse(delta(content="Half")).chunks


@pytest.mark.parametrize(
    "chunks",
    [
        [b'{"error": {"message": "The cause."}}'],
        [*HALF, *sse({"object": "error", "code": 400, "message": "The cause."}, "[DONE]").chunks],
        [*HALF, b'error: {"code": 400, "message": "The cause."}\n\ndata: [DONE]\n\n'],
    ],
)
def test_an_error_in_place_of_a_streams_end_is_shown(provider, chunks):
    provider.say(Raw(chunks, headers={"Content-Type": "text/event-stream"}))
    result = Agent(provider.model()).run("Go")
    assert result.outcome == "escalated" and "The cause." in result.summary


@pytest.mark.parametrize(
    ("native", "finish"), [("MAX_TOKENS", "length"), ("RECITATION", "refused"), ("fin", "stop")]
)
def test_a_models_own_reason_counts_when_a_gateway_says_stop(native, finish):
    end = {"choices": [{"finish_reason": "stop", "native_finish_reason": native}]}
    assert read("chat", [*HALF, *sse(end).chunks])[0].finish == finish


def test_thoughts_and_refusals_among_the_parts_of_a_text(provider):
    parts = [{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "Hi"}]
    reply, streamed = read("chat", sse(delta("stop", content=parts)).chunks)
    assert reply.text == streamed == "Hi"
    refusal = [{"type": "refusal", "refusal": "No."}]
    assert read("chat", sse(delta("stop", content=refusal)).chunks)[0].finish == "refused"
    provider.say("<thought>Hm.</thought>Hi")
    assert Agent(provider.model("gemini:m")).run("Go").answer == "Hi"


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think>a</think>\n\nb", "b"),
        ("\n<think></think>b <think>c</think>", "b <think>c</think>"),
        ("<think>never closed", ""),
        ("Use <think>\n</think>\ntags.", "Use <think>\n</think>\ntags."),
        ("Close it with </think>.", "Close it with </think>."),
        ("<thin ice>", "<thin ice>"),
    ],
)
def test_thinking_is_taken_out_however_it_is_cut(text, answer):
    assert split_thinking(text)[1] == answer
    for size in range(1, len(text) + 1):
        streamed = []
        text_filter = TextFilter(streamed.append)
        for start in range(0, len(text), size):
            text_filter.feed(text[start : start + size])
        text_filter.flush()
        assert "".join(streamed) == answer


@pytest.mark.parametrize("thought", ["<think>嗯</think>\n\n", "嗯\n</think>\n\n"])
def test_thinking_in_the_text_goes_back_unchanged(provider, shop, go, thought):
    provider.say(Say(thought + "查。", [call("lookup", order_id="A")]), thought + "好。")
    assert go(shop.agent()).answer == "好。"
    assert provider.requests[1]["messages"][2]["content"] == thought + "查。"


def chat_by_sdk(url, stream):
    import openai

    with openai.OpenAI(base_url=url, api_key="test") as client:
        if stream:
            with client.chat.completions.stream(model="m", messages=HELLO) as events:
                reply = events.get_final_completion()
        else:
            reply = client.chat.completions.create(model="m", messages=HELLO)
    message, usage = reply.choices[0].message, reply.usage
    calls = [(c.id, c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]
    return message.content, calls, usage.prompt_tokens, usage.completion_tokens


def responses_by_sdk(url, stream):
    import openai

    asked = {"model": "m", "input": HELLO, "store": False, "max_output_tokens": 99}
    with openai.OpenAI(base_url=url, api_key="test") as client:
        if stream:
            with client.responses.stream(**asked) as events:
                reply = events.get_final_response()
        else:
            reply = client.responses.create(**asked)
            type(reply).model_validate(reply.to_dict())
    made = [item for item in reply.output if item.type == "function_call"]
    calls = [(item.call_id, item.name, json.loads(item.arguments)) for item in made]
    return reply.output_text, calls, reply.usage.input_tokens, reply.usage.output_tokens


def messages_by_sdk(url, stream):
    import anthropic

    asked = {"model": "m", "max_tokens": 99}
    asked["messages"] = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    with anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key="test") as client:
        if stream:
            with client.messages.stream(**asked) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**asked)
            type(reply).model_validate(reply.to_dict())
    text = "".join(block.text for block in reply.content if block.type == "text")
    calls = [(b.id, b.name, b.input) for b in reply.content if b.type == "tool_use"]
    usage = reply.usage
    given = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    return text, calls, given, usage.output_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("format", MODELS)
def test_the_vendors_clients_read_our_servers_as_we_do(format, stream, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    by_sdk = {"chat": chat_by_sdk, "responses": responses_by_sdk, "messages": messages_by_sdk}
    with Server(format) as server:
        server.say(TURN, TURN)
        theirs, ours = by_sdk[format](server.url, stream), ask(server, stream)
    assert theirs == (ours.text, calls_of(ours), ours.usage.input_tokens, ours.usage.output_tokens)


def test_a_messages_stream_may_end_with_no_stop_reason():
    piece = {"type": "content_block_delta", "index": 0, "delta": {"text": "好"}}
    with Server("messages") as server:
        server.say(named_events(piece, {"type": "message_stop"}))
        assert list(Agent(server.model()).stream("Go"))[-1].result.answer == "好"
