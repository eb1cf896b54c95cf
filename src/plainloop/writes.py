"""The part of a run's state that knows which writes were made, each by its signature."""

from collections.abc import Iterable

from plainloop.events import CallFinished, CallStarted


class Writes:
    def __init__(self, inherited: Iterable[str]) -> None:
        self.made: set[str] = set()  # by this run or its sub-agents, for certain or perhaps
        self.unsettled = set(inherited)  # in doubt, or made by an earlier run that did not finish
        self.delegated: set[str] = set()  # made by sub-agents, out of the model's sight
        self.latest: list[str] = []  # those of the last turn that wrote, in order
        self.latest_step = 0
        self.told_done_step: int | None = None  # when the model heard that they were done

    def call_finished(self, started: CallStarted | None, result: CallFinished, step: int) -> None:
        if result.status == "already_done":
            self.told_done_step = self.told_done_step or step
        elif result.writes:
            self.made.update(result.writes)
            (self.delegated if result.ok else self.unsettled).update(result.writes)
            self.latest = []
        elif started and started.signature and result.ok:
            earlier = self.latest if step == self.latest_step else []
            self.latest, self.latest_step = [*earlier, started.signature], step
            self.told_done_step = None
            self.unsettled.discard(started.signature)
            if started.effect == "write":
                self.made.add(started.signature)
        elif started and result.maybe_applied:
            self.made.add(started.signature)
            self.unsettled.add(started.signature)

    def handed_on(self, *, with_successes: bool) -> tuple[str, ...]:
        """Those that the thread's next run may not repeat unasked."""
        return tuple(sorted(self.unsettled | self.made if with_successes else self.unsettled))
