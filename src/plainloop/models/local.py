"""The embedded model: a GGUF file run by llama.cpp, with no key and no server to set up."""

import json
import threading
from importlib.util import find_spec

import aiohttp

from plainloop.errors import ModelError, SetupError, missing_extra
from plainloop.messages import Json, ModelInfo, Rate, Usage
from plainloop.models.engine import Engine
from plainloop.models.markup import lift_calls
from plainloop.models.prompted import rewrite
from plainloop.protocol import OnText, Reply, Request
from plainloop.threads import in_thread

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_WINDOW = 8192

_engines: dict[str, Engine] = {}
_loading = threading.Lock()


class LocalModel:
    def __init__(
        self,
        source: str = "",
        *,
        context_window: int | None = None,
        max_output: int | None = None,
        tool_mode: str = "auto",
        timeout: float = 300,
        options: Json | None = None,
    ) -> None:
        self._source = source or DEFAULT_MODEL
        self._window = context_window or DEFAULT_WINDOW
        self._timeout = timeout
        self._options = {"temperature": 0, **(options or {})}
        name = f"local:{source}" if source else "local"
        self._info = ModelInfo(
            name, (Rate(0, 0),), self._window, max_output or 1024, prompted=True, overhead=400
        )

    async def prepare(self) -> ModelInfo:
        if self._source not in _engines:
            await in_thread(self._load)
        return self._info

    def _load(self) -> None:
        if not find_spec("xllamacpp"):
            raise missing_extra("local", "The embedded model")
        from plainloop.models.weights import locate

        with _loading:
            if self._source not in _engines:
                try:
                    _engines[self._source] = Engine(locate(self._source), self._window)
                except RuntimeError as error:
                    raise SetupError(f"Cannot load {self._source} ({error}).") from error

    async def complete(self, request: Request, on_text: OnText | None) -> Reply:
        engine, plain = _engines[self._source], rewrite(request)
        messages = [{"role": "system", "content": plain.instructions}]
        messages += [{"role": message.role, "content": message.text} for message in plain.messages]
        body = {"messages": messages, "max_tokens": request.max_output, **self._options}
        async with (
            aiohttp.ClientSession(headers={"Authorization": f"Bearer {engine.key}"}) as session,
            session.post(f"{engine.url}/v1/chat/completions", json=body) as response,
        ):
            data = await response.json()
        if "error" in data:
            raise ModelError(json.dumps(data["error"]))
        choice, usage = data["choices"][0], data["usage"]
        reply = Reply(
            choice["message"]["content"],
            finish="length" if choice["finish_reason"] == "length" else "stop",
            usage=Usage(usage["prompt_tokens"], usage["completion_tokens"]),
        )
        reply = lift_calls(reply, anywhere=True)
        if on_text and reply.text:
            on_text(reply.text)
        return reply
