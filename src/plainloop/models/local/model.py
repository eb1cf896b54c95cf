"""The embedded model: a GGUF file run by llama.cpp, with no key and no server to set up."""

import asyncio
import threading
from importlib.util import find_spec
from pathlib import Path

from plainloop._util.aio import in_thread
from plainloop.errors import ModelError, SetupError, missing_extra
from plainloop.messages import Json, ModelInfo, Rate, Reply, Request
from plainloop.models.formats.prompted import overhead
from plainloop.models.local.engine import Engine
from plainloop.protocols import OnText

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_WINDOW = 8192  # memory for the whole window is taken at the start

_EXTRA = ("filelock", "gguf", "huggingface_hub", "ml_dtypes", "safetensors", "tqdm", "xllamacpp")
_engines: dict[tuple[Path, int], Engine] = {}
_loading = threading.Lock()


class LocalModel:
    """`source` is what follows "local:", or "" for the default. The rest is as for `Model`."""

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
        self._name = f"local:{source}" if source else "local"
        self._source = source.strip() or DEFAULT_MODEL
        self._window, self._max_output = context_window or DEFAULT_WINDOW, max_output
        # The default model writes ten tokens a second, and is rambling by then.
        self._longest_reply = 8192 if source else 512
        self._tool_mode, self._timeout = tool_mode, timeout
        self._options = {"temperature": 0, **(options or {})}
        self._loaded: tuple[Engine, ModelInfo] | None = None

    async def prepare(self) -> ModelInfo:
        return (await self._ready())[1]

    async def complete(self, request: Request, on_text: OnText | None) -> Reply:
        from plainloop.models.local.turn import Turn  # with the HTTP client, so late

        if any(message.media for message in request.messages):
            raise ModelError("The embedded model reads only text: use a hosted one for media.")
        engine, info = await self._ready()
        turn = Turn(engine, self._timeout, self._options, on_text)
        try:
            async with asyncio.timeout(self._timeout):
                return await turn.take(request, prompted=info.prompted)
        except TimeoutError:
            problem = f"The embedded model did not finish in {self._timeout:g} s: raise timeout=."
            raise ModelError(problem, "transient", billed=True) from None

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
        return ModelInfo(
            self._name,
            (Rate(0, 0),),
            engine.window,
            self._max_output or min(engine.window // 4, self._longest_reply),
            retries=1,
            prompted=self._tool_mode == "prompted" or not engine.takes_tools,
            overhead=overhead(),  # a template with tools takes about as many words as we do
        )


def _load(source: str, window: int) -> Engine:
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
