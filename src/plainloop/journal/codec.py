"""Events as stored JSON. A setup is kept apart, so that runs with the same one share a copy."""

import hashlib
from collections.abc import Iterable

import msgspec

from plainloop.errors import StoreError
from plainloop.events import Configured, Event, Setup, StoredEvent

_encode = msgspec.json.Encoder().encode
_decode_event = msgspec.json.Decoder(StoredEvent).decode
_NO_SETUP = Setup({})


def encode(event: Event) -> tuple[bytes, tuple[str, bytes] | None]:
    """The event's JSON, and the digest and JSON of its setup if it has one."""
    if not isinstance(event, Configured):
        return _encode(event), None
    setup = _encode(event.setup)
    return _encode(event.replace(setup=_NO_SETUP)), (hashlib.sha256(setup).hexdigest()[:32], setup)


def decode(rows: Iterable[tuple[bytes, bytes | None]]) -> list[Event]:
    """From pairs of an event's JSON and its setup's."""
    events: list[Event] = []
    setups: dict[bytes, Setup] = {}
    try:
        for body, setup in rows:
            event = _decode_event(body)
            if setup:
                setups[setup] = setups.get(setup) or msgspec.json.decode(setup, type=Setup)
                event = event.replace(setup=setups[setup])
            events.append(event)
    except msgspec.DecodeError as error:
        problem = f"An event in the store is damaged, or from a newer plainloop ({error})."
        raise StoreError(problem) from error
    return events
