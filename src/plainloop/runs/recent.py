"""The states of runs that have lately paused or had their turn, so as not to fold them again.

This only saves time. The journal has the truth, and `loading` checks each state against it.
"""

import copy
from typing import TypeVar

import msgspec

from plainloop.events import Started
from plainloop.state import State

T = TypeVar("T")

MAX_RUNS = 200
MAX_CHARACTERS = 30_000_000  # in all of them together

_kept: dict[str, tuple[State, int]] = {}  # with its size, by run id, oldest first


def keep(state: State) -> None:
    """From now on the state must not change."""
    if not state.ended or (state.is_final and state.started.thread is None):
        return
    known, size = get(state.id), _size(state)
    if (known and known.ended == state.ended) or size > MAX_CHARACTERS:
        return
    for outdated in filter(None, (known, turn_before(state.started))):
        _kept.pop(outdated.id, None)
    _kept[state.id] = state, size
    total = 0
    for count, (run_id, (_, size)) in enumerate(reversed(_kept.copy().items()), 1):
        if (total := total + size) > MAX_CHARACTERS or count > MAX_RUNS:
            _kept.pop(run_id, None)


def get(run_id: str) -> State | None:
    return _kept.get(run_id, (None, 0))[0]


def turn_before(started: Started) -> State | None:
    if not started.turn:
        return None
    for state, _ in reversed(_kept.copy().values()):
        other = state.started
        if (other.turn + 1, other.thread, other.user) == (
            started.turn,
            started.thread,
            started.user,
        ):
            return state
    return None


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
    return state.conversation.characters + sum(map(_size, children))
