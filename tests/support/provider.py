"""A strict Chat Completions server on loopback, which answers from a script."""

import contextlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from plainloop import Model


@dataclass
class Say:
    """A reply. It is sent whole or as a stream, whichever the request asks for."""

    text: str | None = None
    calls: list = field(default_factory=list)
    finish: str | None = None
    usage: dict | bool | None = True  # True: counted from the request and the reply
    extra: dict = field(default_factory=dict)


@dataclass
class Raw:
    """A response given byte for byte. A number among the chunks is a pause in seconds."""

    chunks: list
    status: int = 200
    headers: dict = field(default_factory=dict)
    drop: bool = False


def call(name, arguments="{}", /, id="call_0", **named):
    return {"id": id, "name": name, "arguments": json.dumps(named) if named else arguments}


def error(status, message, headers=None, **more):
    body = json.dumps({"error": {"message": message, **more}}).encode()
    return Raw([body], status, {"Content-Type": "application/json", **(headers or {})})


def sse(*payloads, drop=False):
    events = [p if isinstance(p, str) else json.dumps(p, ensure_ascii=False) for p in payloads]
    chunks = [f"data: {event}\n\n".encode() for event in events]
    return Raw(chunks, headers={"Content-Type": "text/event-stream"}, drop=drop)


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def count_tokens(value):
    """One for each Chinese character, and one for every four of the rest."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    wide = len(re.findall(r"[^\x00-\x7f]", text))
    return wide + (len(text) - wide) // 4 + 1


def prompt_tokens(request):
    return count_tokens([request["messages"], request.get("tools")])


def check_strictly(request):
    """What the fussiest providers insist on."""
    for tool in request.get("tools", []):
        assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", tool["function"]["name"])
        assert tool["function"]["parameters"]["type"] == "object"
    seen, unanswered = set(), []
    for message in request["messages"]:
        if message["role"] == "tool":
            assert unanswered and message["tool_call_id"] == unanswered.pop(0), "an orphan result"
            assert message["content"]
            continue
        assert not unanswered, "a call has no result"
        assert message["content"] or message.get("tool_calls"), "an empty message"
        for made in message.get("tool_calls", []):
            assert made["id"] and made["id"] not in seen, "a missing or repeated id"
            assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", made["function"]["name"])
            assert isinstance(json.loads(made["function"]["arguments"]), dict)
            seen.add(made["id"])
            unanswered.append(made["id"])
    assert not unanswered, "a call has no result"
    assert request["messages"][-1]["role"] != "assistant"


def as_response(line, request):
    if isinstance(line, Raw):
        return line
    if not isinstance(line, Say):
        calls = line if isinstance(line, list) else [line]
        line = Say(line) if isinstance(line, str) else Say(calls=calls)
    calls = [
        {"type": "function", "function": {"name": c["name"], "arguments": c["arguments"]}}
        | ({} if c["id"] is None else {"id": c["id"]})
        for c in line.calls
    ]
    finish, usage = line.finish or ("tool_calls" if calls else "stop"), line.usage
    if usage is True:
        cap = request.get("max_tokens") or request["max_completion_tokens"]
        written = min(count_tokens([line.text, calls]), cap)
        usage = {"prompt_tokens": prompt_tokens(request), "completion_tokens": written}
    if not request.get("stream"):
        message = {"role": "assistant", "content": line.text, "tool_calls": calls or None}
        choice = {"index": 0, "message": message | line.extra, "finish_reason": finish}
        body = json.dumps({"choices": [choice], "usage": usage}).encode()
        return Raw([body], headers={"Content-Type": "application/json"})

    chunks = [delta(**{name: piece}) for name, text in line.extra.items() for piece in cut(text)]
    chunks += [delta(content=piece) for piece in cut(line.text or "")]
    for index, made in enumerate(calls):
        first, *rest = cut(made["function"]["arguments"]) or [""]
        opening = made | {"index": index, "function": made["function"] | {"arguments": first}}
        pieces = [opening, *({"index": index, "function": {"arguments": r}} for r in rest)]
        chunks += [delta(tool_calls=[piece]) for piece in pieces]
    return sse(*chunks, delta(finish), {"choices": [], "usage": usage}, "[DONE]")


def cut(text):
    if not isinstance(text, str):
        return [text]
    size = max(3, len(text) // 20)
    return [text[i : i + size] for i in range(0, len(text), size)]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        response = self.server.answer(self.path, self.headers, body)
        with contextlib.suppress(OSError):  # the client has hung up
            self.send_response(response.status)
            for name, value in (response.headers | {"Transfer-Encoding": "chunked"}).items():
                self.send_header(name, value)
            self.end_headers()
            for chunk in response.chunks:
                if isinstance(chunk, bytes):
                    self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
                else:
                    time.sleep(chunk)
            self.close_connection = response.drop
            if not response.drop:
                self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


class Provider(ThreadingHTTPServer):
    """A line of the script is text, a call, a list of calls, Say, Raw, or a function of the
    request that gives one of these. A function that is the last line answers for ever."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script, self.requests, self.bodies, self.headers, self.paths = [], [], [], [], []
        self.complaints = []
        self.check, self.respond = check_strictly, as_response
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def say(self, *lines):
        self.script += lines

    def model(self, name="test", **options):
        return Model(name, **{"base_url": self.url, "price": (1, 4)} | options)

    def results(self, index=-1):
        """The tool results in a request."""
        return [m["content"] for m in self.requests[index]["messages"] if m["role"] == "tool"]

    def answer(self, path, headers, body):
        request = json.loads(body)
        try:
            with self._lock:
                self.requests.append(request)
                self.bodies.append(body)
                self.headers.append(headers)
                self.paths.append(path)
                self.check(request)
                assert self.script, "the script has run out"
                lasts = len(self.script) == 1 and callable(self.script[0])
                line = self.script[0] if lasts else self.script.pop(0)
            return self.respond(line(request) if callable(line) else line, request)
        except Exception as complaint:
            self.complaints.append(complaint)
            return error(400, f"invalid request: {complaint!r}")

    def handle_error(self, request, client_address):
        pass  # a killed client

    def close(self):
        self.shutdown()
        self.server_close()
