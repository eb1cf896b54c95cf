"""What the world answers in one turn of a case: results, decisions and the user's replies."""

import itertools
from collections import deque
from collections.abc import Mapping, Sequence

from plainloop.evals import matching
from plainloop.evals.cases import Checks, ListedCall
from plainloop.state import CallState, State
from plainloop.tools.tool import Tool


class Script:
    """Pairs each call with the listing that says most about it, and with each listing in turn.

    Args:
        fallback: The script of the whole case, for what a turn's own does not say.
        exact: Whether a listing must have all of a call's arguments.
    """

    def __init__(
        self,
        checks: Checks,
        tools: Mapping[str, Tool],
        fallback: "Script | None" = None,
        *,
        exact: bool = False,
    ) -> None:
        self.checks = checks
        self._tools = tools
        self._fallback = fallback
        self._exact = exact
        scripted = [each for each in checks.calls if each.endings or each.corrected is not None]
        self._listings = sorted(scripted, key=lambda each: -len(each.arguments))
        self._used: set[int] = set()
        self._paired: dict[tuple[str, str], ListedCall | None] = {}
        self._answers = deque(checks.answers)

    @property
    def calls(self) -> list[ListedCall]:
        return [*self.checks.calls, *(self._fallback.calls if self._fallback else ())]

    def listing_for(self, state: State, call: CallState) -> ListedCall | None:
        key = state.id, call.call.id
        if key not in self._paired:
            self._paired[key] = self._take(state, call)
        if self._fallback and not self._paired[key]:
            return self._fallback.listing_for(state, call)
        return self._paired[key]

    def next_answer(self) -> str | None:
        if self._answers:
            return self._answers.popleft()
        return self._fallback.next_answer() if self._fallback else None

    def lists(self, state: State, call: CallState) -> bool:
        return any(self._matches(each, state, call) for each in self.checks.calls)

    def unmade(self, calls: Sequence[matching.MadeCall]) -> list[ListedCall]:
        made = [
            (matching.as_chosen(state, call), self._tools.get(call.call.name))
            for state, call in calls
            if call.started or call.asked  # it passed validation
        ]
        return matching.unmade(self.checks.calls, made)

    def _take(self, state: State, call: CallState) -> ListedCall | None:
        unused = (number for number in range(len(self._listings)) if number not in self._used)
        for number in itertools.chain(unused, sorted(self._used, reverse=True)):
            if self._matches(self._listings[number], state, call):
                self._used.add(number)
                return self._listings[number]
        return None

    def _matches(self, listed: ListedCall, state: State, call: CallState) -> bool:
        chosen = matching.as_chosen(state, call)
        if self._exact and listed.arguments.keys() != chosen.arguments.keys():
            return False
        return matching.matches(listed, chosen, self._tools.get(chosen.name))
