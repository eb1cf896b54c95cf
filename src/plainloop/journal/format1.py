"""Building format 2's index of writes and open items for the runs of a format 1 store.

Format 1's events are valid as they stand, so none is rewritten.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator

from plainloop.errors import StoreError
from plainloop.events import Event
from plainloop.items import call_record
from plainloop.journal import codec
from plainloop.journal.sql import Statement, statements_for
from plainloop.protocols import Changes
from plainloop.state import State, fold

log = logging.getLogger("plainloop")

# The top runs above those that did not end in an answer, or that hold a write of unknown outcome.
# `{run_of_commit}` is the number of the run that a row of commits belongs to.
AFFECTED_RUNS = """
    WITH RECURSIVE affected(id, parent) AS (
        SELECT id, parent FROM {p}runs WHERE outcome <> 'done' OR number IN (
            SELECT {run_of_commit} FROM {p}commits WHERE events LIKE '%"maybe_applied":true%'
        ) UNION SELECT run.id, run.parent FROM {p}runs AS run, affected
        WHERE run.id = affected.parent
    ) SELECT id FROM affected WHERE parent IS NULL
"""
# A condition for the run $1 and its sub-agents.
IN_TEAM = """id IN (
    WITH RECURSIVE team(id) AS (
        SELECT CAST($1 AS text) UNION SELECT run.id FROM {p}runs AS run, team WHERE parent = team.id
    ) SELECT id FROM team
)"""


def index_team(top_id: str, commits: Iterable[tuple[bytes, bytes | None]]) -> Iterator[Statement]:
    """Yield the statements that index one run and its sub-agents, given all of their commits."""
    by_run: dict[str, list[Event]] = defaultdict(list)
    try:
        for event in codec.decode(commits):
            by_run[event.run_id].append(event)
        top = _fold_team(top_id, by_run)
    except StoreError as error:  # one damaged run must not keep the whole store shut
        log.error("Run %s is left out of the index of open items. %s", top_id, error)
        return
    records = [
        call_record(top, prefix, state, call)
        for prefix, state, call in top.walk()
        if call.write or call.asked
    ]
    yield from statements_for(Changes(calls=records))


def _fold_team(run_id: str, by_run: dict[str, list[Event]]) -> State:
    state = fold(sorted(by_run[run_id], key=lambda event: event.seq))
    for call in state.calls.values():
        if call.started and call.started.child in by_run:
            state.adopt(call, _fold_team(call.started.child, by_run))
    return state
