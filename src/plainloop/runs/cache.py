"""The states of runs that have lately paused or had their turn, so as not to fold them again.

This only saves time. The journal has the truth, and `loading` checks each state against it.
"""

import copy
import threading
from typing import TypeVar

import msgspec

from plainloop.events import Started
from plainloop.state import State

T = TypeVar("T")

MAX_CHARACTERS = 30_000_000  # in all of them together
STATE_CHARACTERS = 10_000  # what a state takes, apart from its texts

_kept: dict[str, tuple[State, int]] = {}  # with its size, by run id, oldest first
_latest: dict[tuple[str | None, str | None], State] = {}  # by user and thread
_characters = 0
_lock = threading.Lock()


def keep(state: State) -> None:
    """From now on the state must not change."""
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


def _drop(run_id: str) -> None:
    global _characters
    state, size = _kept.pop(run_id)
    _characters -= size
    if _latest.get(key := (state.started.user, state.started.thread)) is state:
        del _latest[key]


def copy_of(state: State) -> State:
    """One that events can be applied to. The sub-agents of its open calls are left out."""
    other = _with_own_containers(state)
    other.conversation = _with_own_containers(state.conversation)
    other.conversation.cache = {}
    other.repeats = _with_own_containers(state.repeats)
    other.writes = _with_own_containers(state.writes)
    for call_id, progress in state.open_calls.items():  # a finished one never changes
        fresh = msgspec.structs.replace(progress, child=None)
        other.calls[call_id] = other.open_calls[call_id] = fresh
    other.turn_calls = [other.calls[progress.call.id] for progress in state.turn_calls]
    other.questions = {key: other.calls[each.call.id] for key, each in state.questions.items()}
    return other


def _with_own_containers(part: T) -> T:
    other = copy.copy(part)
    for name, value in vars(part).items():
        if isinstance(value, (list, dict, set)):
            setattr(other, name, value.copy())
    return other


def _size(state: State) -> int:
    children = (progress.child for progress in state.calls.values() if progress.child)
    return STATE_CHARACTERS + state.conversation.characters + sum(map(_size, children))
