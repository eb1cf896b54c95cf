"""The part of a run's state that notices a model going in circles, or asking for a write twice."""

from collections import Counter
from collections.abc import Iterable

import msgspec

from plainloop.events import CallFinished, CallStarted
from plainloop.messages import Call


class Repeats:
    def __init__(self, unsettled: Iterable[str]) -> None:
        self.warnings = 0  # given since the last progress
        self.stalled_turns = 0  # turns in a row that ended with a call on its third same result
        self._results: dict[bytes, int] = {}  # the latest of each call, hashed
        self._repeats: Counter[bytes] = Counter()  # since the last progress
        self._progressed = self._stalled = False

        self.last_write = ""  # the signature of the latest write that succeeded
        self.last_write_step = 0
        self.told_done_step: int | None = None  # when the model heard that it was already done
        self.unsettled = set(unsettled)  # signatures of writes that may have taken effect
        self.delegated: set[str] = set()  # the same, from sub-agents that finished

    def call_finished(
        self, call: Call, started: CallStarted | None, result: CallFinished, step: int
    ) -> None:
        # Polling is progress for as long as its results change. So is any new call.
        key = msgspec.json.encode((call.name, call.arguments, call.unparsed), order="sorted")
        value = hash((result.text, result.media))
        if self._results.get(key) != value:
            self._results[key], self._progressed = value, True
        else:
            self._repeats[key] += 1
            self._stalled |= self._repeats[key] >= 2

        (self.delegated if result.ok else self.unsettled).update(result.unsettled)
        if result.status == "already_done":
            self.told_done_step = self.told_done_step or step
        elif started and started.signature:
            if result.ok:
                self.last_write, self.last_write_step = started.signature, step
                self.told_done_step = None
                self.unsettled.discard(started.signature)
            elif result.maybe_applied:
                self.unsettled.add(started.signature)

    def turn_finished(self) -> None:
        if self._progressed and self.warnings < 2:  # in an answer-only turn, no call is progress
            self.forgive()
        elif self._stalled or self.stalled_turns:
            self.stalled_turns += 1
        self._progressed = self._stalled = False

    def handed_on(self, *, with_successes: bool = True) -> tuple[str, ...]:
        """The writes that another run, in the thread or the team, may not repeat unasked."""
        successes = self.delegated | {self.last_write} - {""} if with_successes else set()
        return tuple(sorted(self.unsettled | successes))

    def forgive(self) -> None:
        self.warnings = self.stalled_turns = 0
        self._repeats.clear()
