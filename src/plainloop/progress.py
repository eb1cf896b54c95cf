"""From a tool's `Context.progress` to the run's stream."""

import asyncio
import contextlib
import math
import time
from collections import deque

from plainloop._util.redaction import redact
from plainloop.events import CallFinished, Progress
from plainloop.run import Run
from plainloop.state import CallState

MAX_CHARACTERS = 1000
BURST = 100  # reports of one call that pass at any rate
INTERVAL_SECONDS = 0.05  # between those after them; quicker ones are dropped, except the last


class ProgressReporter:
    def __init__(self, run: Run, call: CallState) -> None:
        self._run = run
        self._call = call
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[Progress] = deque()
        self._reports = 0
        self._last = 0.0
        # What a guard would take out of the result must not get out this way.
        self._shows_text = not any(CallFinished in guard.kinds for guard in run.config.guards)

    def __call__(self, text: str, done: float | None, total: float | None) -> None:
        now = time.monotonic()
        is_last = done is not None and done == total
        if self._reports >= BURST and now - self._last < INTERVAL_SECONDS and not is_last:
            return
        self._reports += 1
        self._last = now
        event = Progress(
            call_id=self._call.call.id,
            name=self._call.call.name,
            text=redact(str(text))[:MAX_CHARACTERS] if self._shows_text else "",
            done=_finite(done),
            total=_finite(total),
            run_id=self._run.state.id,
        )
        self._unsent.append(event)
        with contextlib.suppress(RuntimeError):  # an abandoned thread has outlived its loop
            self._loop.call_soon_threadsafe(self.flush)

    def flush(self) -> None:
        """Stream the reports so far, on the run's own event loop."""
        stream = self._run.config.stream
        while self._unsent:
            event = self._unsent.popleft()
            if stream and not (self._call.finished or self._run.state.ended):
                stream.put(event)


def _finite(number: float | None) -> float | None:
    return float(number) if number is not None and math.isfinite(number) else None
