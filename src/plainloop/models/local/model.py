"""The embedded model as a `ChatModel`. It loads on first use, and agents share its process."""

import asyncio
import threading
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from plainloop._util.aio import in_thread
from plainloop.errors import ModelError, SetupError, missing_extra
from plainloop.messages import Json, ModelInfo, Rate, Reply, Request
from plainloop.models.formats.prompted import overhead
from plainloop.models.local.engine import Engine
from plainloop.protocols import ChatModel, OnText

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_WINDOW = 8192  # memory for the whole window is taken at the start

_EXTRA = ("filelock", "gguf", "huggingface_hub", "ml_dtypes", "safetensors", "tqdm", "xllamacpp")
_engines: dict[tuple[Path, int], Engine] = {}
_loading = threading.Lock()


class LocalModel:
    """A model run by llama.cpp on this machine.

    Args:
        source: What follows "local:", or "" for the default model.
        connect: `Model`, with which it talks to its own server. The rest is as for `Model`.
    """

    def __init__(
        self,
        source: str = "",
        *,
        connect: Callable[..., ChatModel],
        context_window: int | None = None,
        max_output: int | None = None,
        tool_mode: str = "auto",
        timeout: float = 300,
        options: Json | None = None,
    ) -> None:
        self._name = f"local:{source}" if source else "local"
        self._source = source.strip() or DEFAULT_MODEL
        self._connect = connect
        self._window = context_window or DEFAULT_WINDOW
        self._max_output = max_output
        self._tool_mode = tool_mode
        self._timeout = timeout
        self._options = {"temperature": 0, **(options or {})}
        self._loaded: tuple[Engine, ModelInfo] | None = None

    async def prepare(self) -> ModelInfo:
        """Download and load the model if need be, and return its limits."""
        _, info = await self._ready()
        return info

    async def complete(self, request: Request, on_text: OnText | None) -> Reply:
        """Take one turn, or raise ModelError."""
        if any(message.media for message in request.messages):
            raise ModelError("The embedded model reads only text: use a hosted one for media.")
        engine, info = await self._ready()
        try:
            async with asyncio.timeout(self._timeout):
                return await self._take_turn(engine, request, on_text, prompted=info.prompted)
        except TimeoutError:
            problem = f"The embedded model did not finish in {self._timeout:g} s: raise timeout=."
            raise ModelError(problem, "transient", billed=True) from None

    async def _take_turn(
        self, engine: Engine, request: Request, on_text: OnText | None, *, prompted: bool
    ) -> Reply:
        # These import the HTTP client, so they come late.
        from plainloop.models.local.client import Client
        from plainloop.models.local.turn import NO_THINKING, PromptedTurn, TemplateTurn

        # On a CPU, SmolLM3 would think for minutes at each step.
        options = (NO_THINKING if engine.is_smollm3 else {}) | self._options
        client = Client(engine, self._connect, self._timeout, options)
        request = await client.escape_special_tokens(request)
        if prompted:
            return await PromptedTurn(client, request, on_text).take()
        if engine.is_smollm3 and "chat_template_kwargs" not in self._options:
            return await TemplateTurn(client, request, on_text).take()
        return await client.chat(request, on_text, {})

    async def _ready(self) -> tuple[Engine, ModelInfo]:
        if not (self._loaded and self._loaded[0].alive):
            engine = await in_thread(_load, self._source, self._window)
            self._loaded = engine, self._describe(engine)
        return self._loaded

    def _describe(self, engine: Engine) -> ModelInfo:
        if self._tool_mode == "native" and not engine.takes_tools:
            raise SetupError(
                f'The chat template of {self._name} has no tools: use tool_mode="auto".'
            )
        # The default model writes ten tokens a second, and is rambling by 512.
        longest_reply = 512 if self._name == "local" else 8192
        return ModelInfo(
            self._name,
            rates=(Rate(0, 0),),
            context_window=engine.window,
            max_output=self._max_output or min(engine.window // 4, longest_reply),
            retries=1,
            prompted=self._tool_mode == "prompted" or not engine.takes_tools,
            overhead=overhead(),  # a template with tools takes about as many words as we do
        )


def _load(source: str, window: int) -> Engine:
    """Return the running engine for a model and a window, starting it if there is none."""
    if not all(map(find_spec, _EXTRA)):
        raise missing_extra("local", "The embedded model")
    from plainloop.models.local.weights import locate

    key = locate(source), window
    with _loading:
        if key not in _engines or not _engines[key].alive:
            try:
                _engines[key] = Engine(*key)
            except (RuntimeError, OSError) as error:
                raise SetupError(
                    f"llama.cpp cannot load {key[0]} ({error}); if the file is damaged delete it "
                    "and get it again, and if memory is short pass a smaller context_window."
                ) from error
        return _engines[key]
