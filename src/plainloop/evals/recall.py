"""Recall cases, on a throwaway memory that has the app's embedder and only the case's facts."""

import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from plainloop._util.redaction import describe
from plainloop.errors import SetupError
from plainloop.evals.cases import RecallCase
from plainloop.evals.report import Attempt
from plainloop.memory import Memory

RANKS_READ = 100


def like_memory(real: Any) -> Memory:
    """Make an empty memory that recalls as the real one does."""
    scratch = Memory(":memory:")
    if isinstance(real, Memory):
        scratch.max_tokens = real.max_tokens
        scratch.embedder = real.embedder
    return scratch


async def try_recalls(real: Any, cases: Sequence[RecallCase]) -> AsyncIterator[tuple[str, Attempt]]:
    """Yield each case's name and attempt. Cases that have the same facts embed them once."""
    if cases:
        await _check(real)
    by_facts: dict[tuple[str, ...], list[RecallCase]] = {}
    for case in cases:
        by_facts.setdefault(case.facts, []).append(case)
    for facts, sharing in by_facts.items():
        async with contextlib.aclosing(like_memory(real)) as memory:
            await memory.aremember(facts)
            for case in sharing:
                yield case.name, await _try(memory, case)


async def _check(memory: Any) -> None:
    if not isinstance(memory, Memory):
        raise SetupError("Recall cases try an agent's memory: give it memory=Memory(...).")
    try:  # a memory whose embedder fails goes on by words, and that score would mislead
        if memory.embedder:
            await memory.embedder.embed(["test"])
    except Exception as error:
        raise SetupError(f"Fix the embedder, which fails with {describe(error)}") from error


async def _try(memory: Memory, case: RecallCase) -> Attempt:
    start = time.perf_counter()
    found = await memory.arecall(case.query, max(case.k, RANKS_READ))
    seconds, places = time.perf_counter() - start, {f.id: n for n, f in enumerate(found, 1)}
    # Remembering a fact again gives its id, however the memory has tidied its text.
    ranks = {fact.text: places.get(fact.id) for fact in await memory.aremember(case.expected)}
    missed = [text for text, rank in ranks.items() if not rank or rank > case.k]
    return Attempt(
        failures=[f"{text!r} is not among the first {case.k}." for text in missed],
        seconds=seconds,
        recall=1 - len(missed) / len(ranks),
        reciprocal_rank=max(1 / rank if rank else 0 for rank in ranks.values()),
        trace=[f"{n}. {fact.text}" for n, fact in enumerate(found[: case.k + 5], 1)],
    )
