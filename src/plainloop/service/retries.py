"""Giving the attempts of one request the same key, for a client that retries but sends none.

A first attempt draws a new key, and leaves it in the store under a hash of the request. A retry
looks it up there, in any process. The keys share a fixed number of slots, and each write to a slot
drops those that have expired, so the store does not grow with the number of requests.
"""

import hashlib
import secrets
import time

import msgspec

from plainloop.protocols import Journal
from plainloop.service.rights import Caller

RETRY_SECONDS = 600
SLOT_DIGITS = 3  # of the hash, so there are 4,096 slots

_Slot = dict[str, tuple[str, float]]  # by the hash of each request: its key, and when it expires


async def key_for_attempt(
    journal: Journal, caller: Caller, request: bytes, *, is_retry: bool
) -> str:
    """Return the key of the latest first attempt at this request, if this is a retry of it."""
    digest = hashlib.sha256(repr(tuple(caller)).encode() + request).hexdigest()[:32]
    name = f"attempts {digest[:SLOT_DIGITS]}"
    while True:
        stored, now = await journal.get(name), time.time()
        slot = msgspec.json.decode(stored or "{}", type=_Slot)
        slot = {each: (key, expiry) for each, (key, expiry) in slot.items() if expiry > now}
        if is_retry and digest in slot:
            return slot[digest][0]
        key = secrets.token_hex(12)
        slot[digest] = key, now + RETRY_SECONDS
        if await journal.swap(name, stored, msgspec.json.encode(slot).decode()):
            return key
