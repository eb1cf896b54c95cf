"""Events as stored JSON. A setup is kept apart, so that runs with the same one share a copy."""

import functools
import hashlib
from collections.abc import Iterable, Sequence

import msgspec

from plainloop.errors import StoreError
from plainloop.events import Configured, Event, Setup, StoredEvent

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(list[StoredEvent]).decode
_NO_SETUP = Setup({})


def encode(events: Sequence[Event]) -> tuple[bytes, tuple[str, bytes] | None]:
    """Encode one commit, and apart from it the setup in it, if any, with its digest."""
    # Only the first: a second in one commit is rare, and stays where it is.
    for index, event in enumerate(events):
        if type(event) is Configured:
            setup = event.setup.json
            rest = [*events[:index], event.replace(setup=_NO_SETUP), *events[index + 1 :]]
            return _encode(rest), (_digest(setup), setup)
    return _encode(events), None


@functools.lru_cache(32)
def _digest(setup: bytes) -> str:
    return hashlib.sha256(setup).hexdigest()[:32]


def decode(commits: Iterable[tuple[bytes, bytes | None]]) -> list[Event]:
    """Decode pairs of a commit's JSON and its setup's."""
    events: list[Event] = []
    setups: dict[bytes, Setup] = {}
    try:
        for body, setup in commits:
            batch = _decode(body)
            if setup:
                setups[setup] = setups.get(setup) or msgspec.json.decode(setup, type=Setup)
                index = [type(event) for event in batch].index(Configured)
                batch[index] = batch[index].replace(setup=setups[setup])
            events += batch
    except msgspec.DecodeError as error:
        problem = f"An event in the store is damaged, or from a newer plainloop ({error})."
        raise StoreError(problem) from error
    return events
