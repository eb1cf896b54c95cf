"""The part of a run's state that notices a model going in circles."""

from collections import Counter

import msgspec

from plainloop.events import CallFinished
from plainloop.messages import Call


class Repeats:
    def __init__(self) -> None:
        self.warnings = 0  # given since the last progress
        self.stalled_turns = 0  # turns in a row since a call gave its third same result
        self._results: dict[bytes, int] = {}  # the latest of each call, hashed
        self._repeats: Counter[bytes] = Counter()  # since the last progress
        self._progressed = self._stalled = False

    @property
    def answer_only(self) -> bool:
        return self.warnings >= 2

    def call_finished(self, call: Call, result: CallFinished) -> None:
        # Polling is progress for as long as its results change. So is any new call.
        key = msgspec.json.encode((call.name, call.arguments, call.unparsed), order="sorted")
        value = hash((result.text, result.media))
        if self._results.get(key) != value:
            self._results[key], self._progressed = value, True
        else:
            self._repeats[key] += 1
            self._stalled |= self._repeats[key] >= 2

    def turn_finished(self) -> None:
        if self._progressed and not self.answer_only:
            self.forgive()
        elif self._stalled or self.stalled_turns:
            self.stalled_turns += 1
        self._progressed = self._stalled = False

    def forgive(self) -> None:
        self.warnings = self.stalled_turns = 0
        self._repeats.clear()
