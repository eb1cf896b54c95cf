"""A run seen as a stream. The loop puts events here, and does not know who reads them."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable

from plainloop.events import Event


class EventStream:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._arrived = asyncio.Event()
        self._drained = asyncio.Event()

    def put(self, event: Event) -> None:
        if not self._events:
            self._drained.clear()
            self._arrived.set()
        self._events.append(event)

    async def drained(self) -> None:
        """Wait until the reader has seen everything and has asked for more."""
        await self._drained.wait()

    async def read(
        self, work: Callable[["EventStream"], Awaitable[None]]
    ) -> AsyncGenerator[list[Event], None]:
        """Do the work and yield its events as they come. Closing this cancels the work."""
        task = asyncio.ensure_future(work(self))
        task.add_done_callback(lambda _: self._arrived.set())
        try:
            while self._events or not task.done():
                if self._events:
                    batch, self._events = self._events, []
                    yield batch
                else:
                    self._drained.set()
                    self._arrived.clear()
                    await self._arrived.wait()
            task.result()
        finally:
            if task.cancel():
                await asyncio.wait([task])


async def one_by_one(batches: AsyncGenerator[list[Event], None]) -> AsyncGenerator[Event, None]:
    async with contextlib.aclosing(batches):
        async for batch in batches:
            for event in batch:
                yield event
