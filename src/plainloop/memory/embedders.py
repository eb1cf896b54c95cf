"""From `embed=` to unit vectors, each under the name of the model that made it."""

import functools
import hashlib
import math
import random
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from plainloop._util.aio import call_either, in_thread
from plainloop._util.text import head
from plainloop.errors import ModelError, SetupError
from plainloop.memory.index import mean_and_spread, similarity
from plainloop.models.model import Model

MAX_TOKENS = 480  # many embedding models refuse more than 512
PROBE = "Which model turns this sentence into a vector? 这句话是哪个模型变成向量的？"

# What a query scores against these shows what "unrelated" is, on this embedder's own scale.
UNRELATED = (
    "The user collects antique barometers.",
    "The user's uncle repairs church organs.",
    "Basalt forms when lava cools quickly.",
    "The ferry was repainted last autumn.",
    "She once won a prize for fencing.",
    "用户的邻居收藏旧邮票。",
    "用户小时候学过皮影戏。",
    "苔藓多长在背阴的石头上。",
    "仓库的梯子去年换过了。",
    "他的表哥在灯塔值过班。",
)


class Embedder:
    name = ""  # known once it has embedded something

    def __init__(self, embed: Any) -> None:
        self.rerank: Callable[[str, list[str]], list[float]] | None = None
        self._unrelated: tuple[str, list[bytes]] = "", []
        self._function: Callable[[list[str]], Any]
        if isinstance(embed, str) and embed.strip().lower() == "local":
            from plainloop.memory.local import EMBEDDER, embed_locally, rerank

            self._function, self.rerank, self._model = embed_locally, rerank, EMBEDDER
        elif isinstance(embed, str | Model):
            model = Model(embed) if isinstance(embed, str) else embed
            place = hashlib.sha256(str(model.base_url).encode())  # it may hold a password
            self._function = functools.partial(_from_endpoint, model)
            self._model = f"{model.name} {place.hexdigest()[:8]}"
        elif callable(embed):
            self._function, self._model = embed, ""
        else:
            raise SetupError(
                'embed must be "local", a model such as "openai:text-embedding-3-small", or a '
                "function from a list of texts to their vectors."
            )

    async def embed(self, texts: Sequence[str]) -> tuple[str, list[bytes]]:
        """Embed texts. Returns the model's name, and the vectors."""
        self._model = self._model or self._fingerprint(*await self._call([PROBE]))
        vectors = await self._call([head(text, MAX_TOKENS) for text in texts])
        self.name = name = f"{self._model} {len(vectors[0]) // 4}"
        return name, vectors

    async def threshold(self, name: str, query: bytes) -> float:
        """Find the similarity above which a text is about the same thing as the query."""
        if self._unrelated[0] != name:
            self._unrelated = await self.embed(UNRELATED)
        mean, spread = mean_and_spread([similarity(query, other) for other in self._unrelated[1]])
        return mean + max(0.3 * (1 - mean), 3 * spread, 0.01)

    async def _call(self, texts: list[str]) -> list[bytes]:
        vectors = await call_either(self._function, texts)
        return await in_thread(_normalise, vectors, len(texts))

    def _fingerprint(self, probe: bytes) -> str:
        """Identify a function by its name and by what it does, to within rounding errors."""
        seeded = random.Random(0)
        planes = (array("f", [seeded.random() - 0.5 for _ in probe[::4]]) for _ in range(24))
        sides = "".join("01"[similarity(probe, plane.tobytes()) > 0] for plane in planes)
        return f"{getattr(self._function, '__name__', type(self._function).__name__)} {sides}"


def _normalise(vectors: Any, count: int) -> list[bytes]:
    lists = [v.tolist() if hasattr(v, "tolist") else v for v in vectors]
    lengths = [math.hypot(*vector) or 1 for vector in lists]
    sizes = {len(vector) for vector in lists}
    if len(lists) != count or len(sizes) != 1 or 0 in sizes or not math.isfinite(sum(lengths)):
        raise ModelError("An embedder must give one finite vector for each text, all of one size.")
    pairs = zip(lists, lengths, strict=True)
    return [array("f", [value / length for value in vector]).tobytes() for vector, length in pairs]


async def _from_endpoint(model: Model, texts: list[str]) -> list[list[float]]:
    from plainloop.models import embeddings  # with the HTTP client, so late

    return await embeddings.embed(model, texts)
