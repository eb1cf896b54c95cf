"""The states of runs that have lately paused or had their turn, so as not to fold them again.

This only saves time. The journal has the truth, and `load.py` checks each state against it.
"""

import threading

from plainloop._util import caches
from plainloop.events import Started
from plainloop.state import State

MAX_CHARACTERS = 30_000_000  # in all of them together
STATE_CHARACTERS = 10_000  # what a state takes, apart from its texts

_kept: dict[str, tuple[State, int]] = {}  # with its size, by run id, oldest first
_latest: dict[tuple[str | None, str | None], State] = {}  # by user and thread
_characters = 0
_lock = threading.Lock()


def keep(state: State) -> None:
    """Remember a state, which from now on must not change."""
    global _characters
    started = state.started
    if not state.ended or (state.is_final and started.thread is None):
        return
    known, size = get(state.id), _size(state)
    if (known and known.ended == state.ended) or size > MAX_CHARACTERS:
        return
    if not _lock.acquire(blocking=False):  # it is not worth a wait
        return
    try:
        for outdated in {get(state.id), turn_before(started)}:
            if outdated:
                _drop(outdated.id)
        _kept[state.id], _latest[started.user, started.thread] = (state, size), state
        _characters += size
        while _characters > MAX_CHARACTERS:
            _drop(next(iter(_kept)))
    finally:
        _lock.release()


def get(run_id: str) -> State | None:
    return _kept.get(run_id, (None, 0))[0]


def turn_before(started: Started) -> State | None:
    state = _latest.get((started.user, started.thread))
    return state if state and state.started.turn + 1 == started.turn else None


@caches.register
def clear() -> None:
    """Forget every state. Those of a thread's later turns hold the text of a deleted run too."""
    with _lock:
        for run_id in list(_kept):
            _drop(run_id)


def _drop(run_id: str) -> None:
    global _characters
    state, size = _kept.pop(run_id)
    _characters -= size
    if _latest.get(key := (state.started.user, state.started.thread)) is state:
        del _latest[key]


def _size(state: State) -> int:
    children = (progress.child for progress in state.calls.values() if progress.child)
    return STATE_CHARACTERS + state.conversation.characters + sum(map(_size, children))
