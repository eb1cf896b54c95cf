"""The runs of a process that share an endpoint slow down together, once it has refused one.

Providers state their limits in different ways or not at all, so the rate is found by trying. It
rises with each request and falls with each refusal, and settles where about one in four is refused.
"""

import asyncio
import time
import weakref

FIRST_RATE = 15.0  # requests a second
MIN_RATE = 0.125
# A rate changes by this many doublings, spread over a second's worth of requests.
GENTLE = 0.4
STEEP = 2.0  # while nothing is refused
SETTLING_SECONDS = 1  # refusals this soon are still the fault of the burst that began it all
FORGET_SECONDS = 60  # after the last refusal


class Pacer:
    """Spaces out the requests to one endpoint, for every event loop of the process."""

    def __init__(self) -> None:
        self._rate = FIRST_RATE
        self._began = self._refused_at = self._next_turn = time.monotonic()
        self._queues = weakref.WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()
        self._unrefused = 0  # the requests since the last refusal

    @property
    def is_outdated(self) -> bool:
        return not self._queues and time.monotonic() - self._refused_at > FORGET_SECONDS

    async def wait_for_turn(self) -> None:
        """Wait behind the runs that came first, and then until a request may go."""
        async with self._queues.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            now = time.monotonic()
            turn = max(now, self._next_turn)
            self._next_turn = turn + 1 / self._rate
            self._unrefused += 1
            if turn > now:  # the rate rises only while it holds requests back
                is_clear = self._unrefused > max(self._rate, 8)
                self._rate *= self._step(STEEP if is_clear else GENTLE)
                await asyncio.sleep(turn - now)

    def slow_down(self, sent_at: float) -> None:
        """Take into account that the request sent at this time was refused."""
        self._refused_at = time.monotonic()
        if sent_at > self._began + SETTLING_SECONDS:
            self._unrefused = 0
            # Less when it is slow already, so that refusals at random cannot bring it to a halt.
            steps = min(3.5, 1.5 + self._rate / 4)
            self._rate = max(self._rate / self._step(GENTLE) ** steps, MIN_RATE)

    def _step(self, doublings: float) -> float:
        return float(2 ** min(doublings / self._rate, 0.5))
