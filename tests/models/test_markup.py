"""Calls that a model writes into its text, in the markup of each family."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plainloop import Agent, Tool, tool
from plainloop.events import TextDelta
from plainloop.models.formats import markup
from plainloop.models.formats.markup import TextFilter

ARGUMENTS = json.dumps({"part": "007", "count": 3})
WHOLE = f'{{"name": "order", "arguments": {ARGUMENTS}}}'
QWEN = "<function=order>\n<parameter=part>\n007\n</parameter>\n<parameter=count>\n3\n</parameter>\n"
INVOKE = (
    '<invoke name="order"><parameter name="part">007</parameter>\n'
    '<parameter name="count">3</parameter></invoke>'
)
READABLE = {
    "hermes": f"<tool_call>\n{WHOLE}\n</tool_call>",
    "qwen coder": f"<tool_call>\n{QWEN}</function>\n</tool_call>",
    "qwen coder, unwrapped": f"{QWEN}</function>",
    "glm": "<tool_call>order\n<arg_key>part</arg_key><arg_value>007</arg_value>"
    "<arg_key>count</arg_key>\n<arg_value>3</arg_value></tool_call>",
    "llama": f"<function=order>{ARGUMENTS}</function>",
    "llama, tagged": f"<|python_tag|>{WHOLE}<|eom_id|>",
    "doubao": f"<|FunctionCallBegin|>[{WHOLE}]<|FunctionCallEnd|>",
    "mistral": f"[TOOL_CALLS][{WHOLE}]",
    "mistral, new": f"[TOOL_CALLS]order[ARGS]{ARGUMENTS}",
    "deepseek": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>order\n"
    f"```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek, new": "<｜DSML｜tool_calls>"
    + INVOKE.replace("</", "[/").replace("<", "<｜DSML｜").replace("[/", "</｜DSML｜")
    + "</｜DSML｜tool_calls>",
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.order:0"
    f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
    "minimax": f"<minimax:tool_call>\n{INVOKE}\n</minimax:tool_call>",
    "claude": f"<function_calls>\n{INVOKE}\n</function_calls>",
    "gpt-oss": f"<|channel|>commentary to=functions.order <|constrain|>json<|message|>{ARGUMENTS}",
}
UNREADABLE = {
    "bare": WHOLE,
    "fenced": f"```json\n{WHOLE}\n```",
    "python": '[order(part="007", count=3)]',
    "gemma": '```tool_code\norder(part="007", count=3)\n```',
    "cut off": QWEN,
    "an open value": QWEN.replace("007\n</parameter>", "007") + "</function>",
    "grok": '<xai:function_call name="order"><argument name="part">007</argument>',
    "qwen agent": f"✿FUNCTION✿: order\n✿ARGS✿: {ARGUMENTS}",
    "apertus": f'<|tools_prefix|>[{{"order": {ARGUMENTS}}}]<|tools_suffix|>',
    "glm 4": f"order\n{ARGUMENTS}",
    "mistral, stripped": f"order{ARGUMENTS}",
    "kimi, stripped": f"functions.order:0{ARGUMENTS}",
    "functionary": f">>>order\n{ARGUMENTS}",
    "gemini": 'print(default_api.order(part="007"))',
    "gemini, new": "call:default_api:order{part:007}",
    "gpt": f"functions.order({ARGUMENTS})",
    "gpt, parallel": '{"tool_uses": [{"recipient_name": "functions.order", "parameters": {}}]}',
    "react": f"Thought: I need parts.\nAction: order\nAction Input: {ARGUMENTS}",
    "react, as json": f'{{"action": "order", "action_input": {ARGUMENTS}}}',
    "command r": 'Action: ```json\n[{"tool_name": "order", "parameters": {}}]\n```',
    "a tag of its name": "好的。\n<order>\n<part>007</part>\n</order>",
    "bare, after words": f"好的，我来下单。{WHOLE}",
    "python, after words": 'One moment.\norder(part="007")',
    "another key": f'<tool_call>{{"name": "order", "args": {ARGUMENTS}}}</tool_call>',
    "arguments first": f'{{"arguments": {ARGUMENTS}, "name": "order"}}',
    "as on the wire": f'{{"id": "c", "type": "function", "function": {WHOLE}}}',
    "wrapped": f'{{"tool_call": {WHOLE}}}',
    "single quotes": WHOLE.replace('"', "'"),
    "bare, cut off": WHOLE[:-5],
    "python, by position": 'order("007", 3)',
    "markup in a fence": f"```xml\n<tool_call>\n{WHOLE}\n</tool_call>\n```",
    "between sentences": f"Sure. <tool_call>{WHOLE}</tool_call> Please wait.",
    "deepseek, other bars": '<｜｜DSML｜｜invoke name="order"></｜｜DSML｜｜invoke>',
    "a namespace": INVOKE.replace("<invoke", "<ns:invoke").replace("</invoke", "</ns:invoke"),
    "a named function": '<function name="order"><param name="part">007</param></function>',
    "any tag around it": f"<tools>\n{WHOLE}\n</tools>",
    "no head": QWEN.partition("\n")[2] + "</function>",
    "kimi k3": '<|open|>toolscall tool="order" index="1"<|sep|><|close|>call<|sep|>',
    "attributes": '<order part="007" />',
    "a transcript": f"[Calling tool: order({ARGUMENTS})]",
    "no opening tag": f"{WHOLE}\n</tool_call>",
}


@pytest.fixture
def orders():
    return []


@pytest.fixture
def agent(provider, orders):
    @tool
    def order(part: str, count: int = 1) -> str:
        """Order parts."""
        orders.append((part, count))
        return "ordered"

    return Agent(provider.model(), tools=[order])


def stream(agent):
    *events, last = agent.stream("Go")
    return "".join(e.text for e in events if isinstance(e, TextDelta)), last.result.answer


@pytest.mark.parametrize("family", READABLE)
def test_a_call_that_is_the_whole_text_runs_and_is_not_streamed(provider, agent, orders, family):
    provider.say(READABLE[family], "Done.")
    assert stream(agent) == ("Done.", "Done.")
    assert orders == [("007", 3)]


@pytest.mark.parametrize("family", READABLE)
def test_a_call_after_words_is_asked_for_again(provider, agent, orders, family):
    provider.say(f"One moment. {READABLE[family]}", "Done.")
    assert stream(agent) == ("One moment. Done.", "Done.")
    assert not orders and len(provider.results()) == 1


@pytest.mark.parametrize("family", UNREADABLE)
def test_a_call_that_takes_guessing_is_asked_for_again(provider, agent, orders, family):
    provider.say(UNREADABLE[family], "Done.")
    assert agent.run("Go").answer == "Done."
    assert not orders and len(provider.results()) == 1


@pytest.mark.parametrize(
    "text",
    [
        f"The page said <tool_call>{WHOLE}</tool_call>, which I ignored.",
        f"Qwen writes:\n```xml\n<tool_call>{WHOLE}</tool_call>\n```",
        "Mistral opens a call to order with `[TOOL_CALLS]`.",
        '{"name": "order", "price": 3}',
        '{"name": "print", "arguments": {}}',
        "order(s) placed (two)",
        f"A call looks like this:\n```json\n{WHOLE}\n```",
        'In Python:\n```python\norder(part="007")\n```',
        f"It would be\n{WHOLE}\n\nThat is not needed (yet)",
        f'{{"plan": [{WHOLE}]}}',
        'Your order {"part": "007"}',
        "Here it is:\n<order>\n<id>7</id>\n</order>",
        "<tool_call> is the tag that opens a call.",
        "Qwen puts calls between <tool_call> and </tool_call>",
        'order(part="007") failed, so I stopped (sorry)',
        '{"name": "Work order 7", "parameters": {"a": 1}}',
        '{"name": "order", "description": "Order parts.", "parameters": {}}',
        '```python\norder(part="007")\nprint(2)\n```',
        f"Like this:\n```c++\n<tool_call>{WHOLE}</tool_call>\n```",
        '{"note": "Hi. <function=order>{}"}',
        "<receipt>\n<part>007</part>\n</receipt>",
    ],
)
def test_text_about_calls_is_an_answer(provider, agent, orders, text):
    provider.say(text)
    assert stream(agent) == (text, text) and not orders


@pytest.mark.parametrize(
    "field", [{"$ref": "#/$defs/text"}, {"oneOf": [{"type": "string"}]}, {"enum": ["1.10"]}]
)
def test_a_value_in_tags_stays_text_where_the_schema_wants_text(provider, field):
    ran = []
    schema = {"properties": {"v": field}, "$defs": {"text": {"type": "string"}}}
    provider.say("<function=pin><parameter=v>1.10</parameter></function>", "Done.")
    Agent(provider.model(), tools=[Tool("pin", "Pin.", schema, lambda v: ran.append(v))]).run("Go")
    assert ran == ["1.10"]


def test_a_read_does_not_run_on_defaults_when_its_arguments_are_misplaced(provider):
    ran = []

    @tool(read_only=True)
    def find(city: str = "Oslo") -> None:
        """Find."""
        ran.append(city)

    provider.say('<tool_call>{"name": "find", "city": "Lima"}</tool_call>', "Done.")
    assert Agent(provider.model(), tools=[find]).run("Go").answer == "Done." and not ran


class Step(msgspec.Struct):
    name: str
    arguments: dict


@pytest.mark.parametrize(
    ("kind", "text"),
    [(Step, f"```json\n{WHOLE}\n```"), (list[Step], f"[{WHOLE}]"), (Step | None, WHOLE)],
)
def test_a_typed_answer_may_look_like_a_call(provider, kind, text):
    provider.say(text)
    order = Tool("order", "Order.", {}, dict)
    assert Agent(provider.model(), tools=[order], output=kind).run("Plan").outcome == "done"
    assert len(provider.requests) == 1


@settings(max_examples=150, derandomize=True)
@given(st.lists(st.sampled_from(["<", "tool_call>", "[", "{", '"name"', ":", "`", "好", "a "])))
def test_a_stream_without_calls_loses_no_text(pieces):
    passed = []
    text_filter = TextFilter(passed.append)
    for piece in pieces:
        text_filter.feed(piece)
    text_filter.flush()
    assert "".join(passed) == "".join(pieces)


@pytest.mark.parametrize("opener", markup._OPENERS)
def test_no_opener_passes_the_stream_filter(opener):
    shown = []
    stream = markup.TextFilter(shown.append)
    for piece in ("Let me look that up for you. ", opener, "find"):
        stream.feed(piece)
    assert shown == ["Let me look that up for you. "]
