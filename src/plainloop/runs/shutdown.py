"""Stopping a worker or a server without cutting off a write."""

import asyncio
import time
from collections.abc import Callable, Collection
from typing import Any

from plainloop.run import Effects
from plainloop.runs.drive import watchdogs

GRACE_SECONDS = 5


async def stop_between_effects(
    effects: Effects, tasks: Callable[[], Collection["asyncio.Task[Any]"]]
) -> None:
    """Put each run back after its current effect. Past a short grace, wait only for writes."""
    effects.leaving = True
    give_up = time.monotonic() + GRACE_SECONDS
    while running := list(tasks()):
        await asyncio.wait(running, timeout=0.1)
        if time.monotonic() < give_up:
            continue
        ours = [each for each in list(watchdogs.values()) if each.run.config.effects is effects]
        writers = {each.task for each in ours if each.run.team.writing}
        for task in running:
            if not (task.cancelling() or task in writers):
                task.cancel()
