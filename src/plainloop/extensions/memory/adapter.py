"""A user's own memory, which has only `remember` and `recall`, as a `FactMemory`."""

from collections.abc import Sequence
from typing import Any

from plainloop._util.aio import call_either
from plainloop._util.text import measure
from plainloop.errors import SetupError
from plainloop.protocols import Fact, FactMemory

MAX_TOKENS = 500
TOP_K = 5


def as_fact_memory(memory: Any) -> FactMemory:
    """Adapt what `Agent(memory=)` was given, so that no other code has to ask what it can do."""
    return memory if isinstance(memory, FactMemory) else OwnMemory(memory)


class OwnMemory:
    """Each method of the user's may block or be async. `forget` and `aclose` are optional."""

    can_list = False
    max_tokens = MAX_TOKENS

    def __init__(self, memory: Any) -> None:
        try:
            self._remember = memory.remember
            self._recall = memory.recall
        except AttributeError:
            raise SetupError(
                "memory must be a Memory(), or have remember and recall methods."
            ) from None
        self._forget = getattr(memory, "forget", None)
        self._close = getattr(memory, "aclose", None)

    async def aremember(
        self,
        text: str,
        /,
        *,
        user: str | None = None,
        key: str | None = None,
        source: str | None = None,
    ) -> list[Fact]:
        await call_either(self._remember, text, user=user, key=key)
        return [Fact("", text, source=source, key=key)]

    async def arecall(self, query: str, top_k: int = 3, *, user: str | None = None) -> list[Fact]:
        return list(map(_as_fact, await call_either(self._recall, query, top_k, user=user)))

    async def arelevant(self, query: str, *, user: str | None = None) -> list[Fact]:
        chosen = []
        room = self.max_tokens
        for fact in await self.arecall(query, TOP_K, user=user):
            room -= measure(fact.text).tokens
            if room >= 0:
                chosen.append(fact)
        return chosen

    async def aknown(self, texts: Sequence[str], *, user: str | None = None) -> list[str]:
        """List the texts that a recall of their own words still finds."""
        known = []
        for text in texts:
            found = await self.arecall(text, TOP_K, user=user)
            if any(fact.text.split() == text.split() for fact in found):
                known.append(text)
        return known

    async def aforget(self, fact_id: str | None = None, *, user: str | None = None) -> int:
        if self._forget and fact_id is None:
            await call_either(self._forget, user=user)
        return 0

    async def afacts(self, *, user: str | None = None, limit: int | None = None) -> list[Fact]:
        return []

    async def akeys(self, *, user: str | None = None) -> list[str]:
        return []

    async def ausers(self) -> list[str]:
        return []

    async def ahas_users(self) -> bool:
        return False

    async def aclose(self) -> None:
        if self._close:
            await self._close()


def _as_fact(found: Any) -> Fact:
    text = str(getattr(found, "text", found))
    return Fact(str(getattr(found, "id", "")), text, key=getattr(found, "key", None))
