"""All three formats against a real llama-server. The model is tiny: we judge the wire, not it."""

import asyncio
import http.client
import json
import shutil
import socket
import subprocess
import time

import pytest

from plainloop import Agent, Instructions, Model, SetupError
from plainloop.errors import ModelError
from plainloop.events import TextDelta
from plainloop.messages import Call, Message, Request, ToolSpec

pytestmark = pytest.mark.xdist_group("llama-server")

SCHEMA = {"type": "object", "properties": {"city": {"enum": ["北京", "Oslo"], "type": "string"}}}
SCHEMA["required"] = ["city"]
WEATHER = ToolSpec("weather", "The weather in a city.", SCHEMA)
FORCED = {"llamacpp": "required", "openai": "required", "anthropic": {"type": "any"}}
# This model's own template knows no tools, and the server derives its parser from the template.
TEMPLATE = """\
{%- if tools %}{{ '<|im_start|>system\\nTools: ' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson + '}\\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


@pytest.fixture(scope="module")
def url():
    if not (program := shutil.which("llama-server")):
        pytest.skip("llama-server is not on PATH: install llama.cpp, for instance from conda-forge")
    weights = pytest.importorskip(
        "plainloop.models.local.weights", reason='needs the "local" extra'
    )
    try:
        file = weights.locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    except SetupError as error:
        pytest.skip(str(error))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "-m", file, "--host", "127.0.0.1", "--port", str(port), "--jinja"]
    command += [
        "--ctx-size",
        "2048",
        "--parallel",
        "1",
        "--threads",
        "1",
        "--chat-template",
        TEMPLATE,
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not is_ready(port):
                assert server.poll() is None, "llama-server did not start"
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def is_ready(port):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


def ask(url, prefix, request, on_text=None, **options):
    model = Model(f"{prefix}:smol", base_url=url, temperature=0, **options)
    return asyncio.run(model.complete(request, on_text))


@pytest.mark.parametrize("prefix", FORCED)
def test_a_run_streamed_and_not(url, prefix):
    model = Model(f"{prefix}:smol", base_url=url, temperature=0, max_output=60)
    agent = Agent(model, instructions=Instructions.only("Answer in one word."))
    plain = agent.run("What is the capital of France?")
    *events, last = agent.stream("What is the capital of France?")
    streamed = "".join(event.text for event in events if isinstance(event, TextDelta))
    assert "Paris" in plain.answer and streamed == last.result.answer == plain.answer
    assert last.result.usage.input_tokens == plain.usage.input_tokens > 0


@pytest.mark.parametrize("prefix", FORCED)
@pytest.mark.parametrize("stream", [False, True])
def test_a_call_after_earlier_calls_and_results(url, prefix, stream):
    messages = []
    for number, city in enumerate(["Rome", "Lima", "Bern"]):  # it can only imitate
        call = Call("weather", {"city": city}, f"call_{number}")
        messages += [Message("user", f"Weather in {city}?"), Message("assistant", calls=(call,))]
        messages.append(Message("tool", "Sun.", call_id=call.id))
    messages.append(Message("user", "Weather in Oslo?"))
    request = Request("", messages, (WEATHER,), 60, parallel=False)
    reply = ask(url, prefix, request, [].append if stream else None, tool_choice=FORCED[prefix])
    [made] = reply.calls
    assert (made.name, json.loads(made.unparsed)) == ("weather", {"city": "Oslo"}) and made.id


@pytest.mark.parametrize("prefix", FORCED)
@pytest.mark.parametrize("stream", [False, True])
def test_the_cap_is_obeyed(url, prefix, stream):
    request = Request("", [Message("user", "Write a long story.")], max_output=16)
    reply = ask(url, prefix, request, [].append if stream else None)
    assert (reply.finish, reply.usage.output_tokens) == ("length", 16)


@pytest.mark.parametrize("prefix", FORCED)
def test_a_prompt_that_is_too_long(url, prefix):
    with pytest.raises(ModelError) as raised:
        ask(url, prefix, Request("", [Message("user", "word " * 3000)], max_output=16))
    assert (raised.value.kind, raised.value.window) == ("overflow", 2048)


def test_an_enforced_schema(url):
    request = Request("", [Message("user", "Name a fruit.")], max_output=40, output_schema=SCHEMA)
    assert json.loads(ask(url, "llamacpp", request).text)["city"] in ("北京", "Oslo")


def test_a_request_straight_after_a_stream_gets_through(url):
    async def stream_several():
        model = Model("llamacpp:smol", base_url=url)
        request = Request("", [Message("user", "Hi")], max_output=1)
        return [await model.complete(request, [].append) for _ in range(6)]

    assert [reply.usage.output_tokens for reply in asyncio.run(stream_several())] == [1] * 6
