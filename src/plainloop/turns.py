"""The state of a thread's last run, kept so that the next need not fold the thread again."""

import copy

from plainloop.journal import RunRecord
from plainloop.state import State

MAX_THREADS = 128
MAX_RESULT_CHARACTERS = 2_000_000

_kept: dict[str, tuple[State, int]] = {}  # by run id, oldest first


def keep(state: State, runs_before: int) -> None:
    conversation = state.conversation
    # After a summary, a fold reads fewer runs than went into this state.
    unsummarised = conversation.since == state.started.since
    if unsummarised and sum(map(len, conversation.results.values())) < MAX_RESULT_CHARACTERS:
        _kept[state.id] = state, runs_before
        for run_id in list(_kept)[:-MAX_THREADS]:
            _kept.pop(run_id, None)


def take(record: RunRecord, runs_before: int) -> State | None:
    """What a fold would give, if the run is done and no earlier one has been deleted."""
    state, count = _kept.pop(record.id, (None, 0))
    if not state or (record.outcome, record.updated, runs_before) != ("done", state.at, count):
        return None
    state = copy.copy(state)  # its Result still reads the original
    state.conversation = state.conversation.copy()
    return state
