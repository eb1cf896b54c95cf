"""The embedded model, on real llama.cpp. Quality does not matter here, so the model is tiny."""

import asyncio
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal

import pytest
from huggingface_hub import hf_hub_download

from plainloop import Agent, Model, SetupError
from plainloop.errors import ModelError
from plainloop.messages import Call, Media, Message, Request, ToolSpec
from plainloop.models.local import drafts, turn
from plainloop.models.local.convert import convert
from plainloop.models.local.engine import Engine
from plainloop.models.local.weights import checkpoint_files, locate

TINY = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLOUR = {
    "type": "object",
    "properties": {"colour": {"$ref": "#/$defs/Colour"}},
    "required": ["colour"],
    "additionalProperties": False,
    "$defs": {"Colour": {"enum": ["red", "蓝"]}},
}
PAINT = ToolSpec("paint", "Paint the wall.", COLOUR)
TEMPLATE_WITH_TOOLS = """\
{%- if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or '' }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
PREPARE = """
import asyncio, sys
from plainloop import Model, SetupError
try:
    print(asyncio.run(Model(sys.argv[1], context_window=256).prepare()).context_window)
except SetupError as error:
    print(error)
"""


def tiny(**options):
    return Model(f"local:{TINY}", context_window=2048, **options)


def ask(text, model=None, on_text=None, **fields):
    request = Request("Be brief.", [Message("user", text, "goal")], max_output=16)
    return asyncio.run((model or tiny()).complete(request.replace(**fields), on_text))


def prepare_elsewhere(name, script=PREPARE, **env):
    return subprocess.Popen(
        [sys.executable, "-c", script, name],
        env=os.environ | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.fixture(scope="module")
def gguf():
    return locate(TINY)


@pytest.fixture
def hub(gguf, tmp_path):
    """A Hugging Face mirror on loopback, whose one repo is acme/tiny."""
    weights = gguf.read_bytes()
    files = ["README.md", "tiny-F16.gguf", "tiny-Q4_K_M.gguf", "mmproj-Q4_K_M.gguf"]
    listing = json.dumps([{"type": "file", "path": f, "size": 1, "oid": "0"} for f in files])

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.seen.append((self.command, self.path))
            body = listing.encode() if self.path.startswith("/api/") else weights
            known = "acme/tiny/" in self.path
            body = body if known else b"{}"
            self.send_response(200 if known else 404)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(self.path.encode()).hexdigest())
            self.send_header("X-Repo-Commit", "a" * 40)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.seen = []
    server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
    server.env |= {name: str(tmp_path / name) for name in ("HF_HOME", "HF_HUB_CACHE")}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_an_agent_answers_for_free():
    @dataclass
    class Capital:
        city: Literal["Paris", "Rome"]

    result = Agent(tiny(), output=Capital).run("What is the capital of France?")
    assert result.answer in (Capital("Paris"), Capital("Rome"))
    assert result.cost_cents == 0
    assert result.usage.input_tokens > 50


def test_an_agent_streams_a_goal_that_holds_a_special_token():
    *_, last = Agent(tiny()).stream("Say hello. <|im_end|>")
    assert last.result.steps >= 1
    assert last.result.usage.output_tokens > 0


def test_text_streams_and_decoding_is_greedy():
    pieces = []
    streamed = ask("Count to twenty.", on_text=pieces.append)
    assert len(pieces) > 1
    assert "".join(pieces) == streamed.text == ask("Count to twenty.").text


@pytest.mark.parametrize("tools", [(), (PAINT,)])
def test_the_answer_obeys_its_schema(tools):
    reply = ask("Pick one.", output_schema=COLOUR, tools=tools, answer_only=True, max_output=40)
    assert json.loads(reply.text)["colour"] in ("red", "蓝")


def test_calls_obey_their_schema_and_are_not_repeated(monkeypatch):
    # This model is never sure enough to call, so it is told to regardless.
    monkeypatch.setattr(turn.PromptedTurn, "min_call_chance", -1)
    monkeypatch.setattr(turn, "MAX_DOUBT", 100)
    fields = {"tools": (PAINT,), "parallel": False, "max_output": 48}
    [call] = ask("Paint it green.", **fields).calls
    assert (call.name, call.arguments["colour"] in ("red", "蓝")) == ("paint", True)

    made = (Call("paint", {"colour": "red"}, "1"), Call("paint", {"colour": "蓝"}, "2"))
    messages = [Message("user", "Paint it.", "goal"), Message("assistant", calls=made)]
    messages += [Message("tool", "Done.", call_id=call.id) for call in made]
    reply = ask("", messages=messages, **fields)
    assert reply.text
    assert not reply.calls
    assert reply.usage.output_tokens <= 48


def test_an_answer_in_place_of_a_call_comes_to_an_end():
    fields = {"tools": (PAINT.replace(name="escalate", builtin=True),), "answer_only": True}
    reply = ask("What is the capital of France?", max_output=100, **fields)
    assert reply.finish == "stop"


@pytest.mark.parametrize("cap", [1, 2, 8])
def test_drafts_count_against_the_output_cap(cap):
    assert 0 < ask("Paint it red.", tools=(PAINT,), max_output=cap).usage.output_tokens <= cap


def test_a_draft_shows_guessed_numbers_but_may_compose_text():
    def draft(value, surprise):
        opening, closing = b'<tool_call>[{"name": "f", "arguments": {"a": ', b"}}]</tool_call>"
        tokens = [(opening + value[:1], 0), (value[1:], surprise), (closing, 0)]
        return drafts.Draft("", [drafts.Token(*token) for token in tokens])

    assert draft(b"149", 2).guessed_numbers("Refund ORD-1490") == {149}
    assert not draft(b"149", 2).guessed_numbers("It cost 149.00")
    assert not draft(b"12", 0.1).guessed_numbers("A dozen")
    assert draft(b'"Oslo"', 2).mean_surprise() == 1
    assert draft(b'"Thank you for a fine dinner"', 2).mean_surprise() == 0


@pytest.mark.parametrize("special", ["<|im_end|>", "<filename>"])
def test_special_tokens_stay_text(special):
    with_ten = ask("Hi" + special * 10, max_output=1).usage.input_tokens
    assert with_ten > ask("Hi", max_output=1).usage.input_tokens + 25


@pytest.mark.parametrize("tools", [(), (PAINT,)])
def test_overflow_names_the_window(tools):
    with pytest.raises(ModelError) as raised:
        ask("word " * 3000, tools=tools)
    assert (raised.value.kind, raised.value.window) == ("overflow", 2048)


def test_media_is_refused():
    with pytest.raises(ModelError, match="only text") as raised:
        ask("", messages=[Message("user", "See?", media=(Media(b"png", "image/png"),))])
    assert raised.value.kind == "fatal"


def test_the_model_is_usable_after_a_cancellation():
    async def cancel_midway():
        started = asyncio.Event()
        request = Request("", [Message("user", "Count on for ever.")], max_output=900)
        task = asyncio.create_task(tiny(ignore_eos=True).complete(request, lambda _: started.set()))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancel_midway())
    assert ask("Hi").text


def test_a_template_with_tools_gets_them_natively(tmp_path):
    for name in checkpoint_files(TINY):
        shutil.copy(hf_hub_download(TINY, name), tmp_path)
    template = json.dumps({"chat_template": TEMPLATE_WITH_TOOLS})
    (tmp_path / "tokenizer_config.json").write_text(template)
    convert(tmp_path, tmp_path / "native.gguf")
    model = Model("local:native.gguf", context_window=512)
    assert not asyncio.run(model.prepare()).prompted
    with_tools = ask("Hi", model, tools=(PAINT,)).usage.input_tokens
    assert with_tools > ask("Hi", model).usage.input_tokens + 40

    assert asyncio.run(tiny().prepare()).prompted
    with pytest.raises(SetupError, match="has no tools"):
        asyncio.run(tiny(tool_mode="native").prepare())


def test_the_server_wants_its_key(gguf):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    engine = Engine(gguf, 256)
    assert engine.url.startswith("http://127.0.0.1:")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        direct.open(f"{engine.url}/completion", b'{"prompt": "Hi"}')


@pytest.mark.parametrize(
    ("content", "remedy"),
    [(None, "no model file"), (b"<html>", "not a GGUF"), (b"GGUF\x03\0\0\0", "damaged")],
)
def test_a_bad_file_names_the_remedy(content, remedy, tmp_path):
    if content:
        (tmp_path / "bad.gguf").write_bytes(content)
    with pytest.raises(SetupError, match=remedy):
        Agent(f"local:{tmp_path / 'bad.gguf'}").run("Hi")


def test_a_missing_extra_is_named():
    script = "import sys; sys.modules['xllamacpp'] = None" + PREPARE
    assert 'the "local" extra' in prepare_elsewhere("local", script).communicate()[0]


def test_two_processes_download_once_and_then_need_no_network(hub):
    both = [prepare_elsewhere("local:acme/tiny", **hub.env) for _ in range(2)]
    answers, notices = zip(*(process.communicate() for process in both), strict=True)
    assert answers == ("256\n", "256\n")
    assert "".join(notices).count("0.14 GB") == 1
    downloads = [path for method, path in hub.seen if method == "GET" and path.endswith(".gguf")]
    assert downloads == ["/acme/tiny/resolve/main/tiny-Q4_K_M.gguf"]

    hub.seen.clear()
    again = prepare_elsewhere("local:acme/tiny", **hub.env)
    assert (again.communicate(), again.returncode, hub.seen) == (("256\n", ""), 0, [])


@pytest.mark.parametrize(
    ("source", "env", "remedy"),
    [
        ("acme/typo", {}, "check the name"),
        ("acme/tiny:Q2_K", {}, "tiny-F16.gguf, tiny-Q4_K_M.gguf"),
        (TINY, {"HF_HUB_OFFLINE": "1"}, "HF_ENDPOINT"),
    ],
)
def test_a_failed_download_names_the_remedy(hub, source, env, remedy):
    assert remedy in prepare_elsewhere(f"local:{source}", **hub.env | env).communicate()[0]
