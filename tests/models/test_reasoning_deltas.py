"""A model's thoughts stream apart from its text, in each wire format."""

import pytest
from provider import Say, sse

from plainloop import Agent, ReasoningDelta, Replied, TextDelta

THINKING = {"type": "thinking", "thinking": ""}
MESSAGES = sse(
    {"type": "content_block_start", "index": 0, "content_block": THINKING},
    {"type": "content_block_delta", "index": 0, "delta": {"thinking": "Add them."}},
    {"type": "content_block_delta", "index": 0, "delta": {"signature": "opaque"}},
    {"type": "content_block_delta", "index": 1, "delta": {"text": "Four."}},
    {"type": "message_stop"},
)
ANSWER = {"type": "message", "content": [{"type": "output_text", "text": "Four."}]}
RESPONSES = sse(
    {"type": "response.reasoning_summary_text.delta", "delta": "Add them."},
    {"type": "response.output_text.delta", "delta": "Four."},
    {"type": "response.completed", "response": {"status": "completed", "output": [ANSWER]}},
)
CHAT = Say("Four.", extra={"reasoning_content": "Add them."})


def joined(events, kind):
    return "".join(event.text for event in events if isinstance(event, kind))


@pytest.mark.parametrize(
    "name, reply",
    [("test", CHAT), ("anthropic:claude-test", MESSAGES), ("openai:gpt-test", RESPONSES)],
)
def test_thoughts_stream_apart(provider, name, reply):
    provider.check = lambda _: None  # it knows only one format
    provider.say(reply)
    events = list(Agent(provider.model(name, api_key="a-test-key")).stream("2 + 2?"))
    assert (joined(events, ReasoningDelta), joined(events, TextDelta)) == ("Add them.", "Four.")


def test_none_stream_past_a_guard_that_reads_replies(provider):
    provider.say(CHAT)
    events = list(Agent(provider.model(), guard={Replied: lambda reply, _: reply}).stream("2 + 2?"))
    assert (joined(events, ReasoningDelta), joined(events, TextDelta)) == ("", "Four.")
