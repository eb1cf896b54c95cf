"""Keeping the keys that models were given out of errors, logs and the journal."""

import weakref
from urllib.parse import quote

from plainloop._util.text import encodable

_keys: dict[int, set[str]] = {}  # by the id of their owner


def conceal(key: str, owner: object = None) -> None:
    """Redact a secret while its owner lives, since a server may build a model for each user."""
    # Anything shorter is a placeholder, and blanking it would garble ordinary words.
    if len(key) < 8:
        return
    if owner is not None and id(owner) not in _keys:
        weakref.finalize(owner, _keys.pop, id(owner), None).atexit = False
    _keys.setdefault(id(owner), set()).update((key, quote(key, safe="")))


def redact(text: str) -> str:
    found = [key for key in set[str]().union(*list(_keys.values())) if key in text]
    for key in sorted(found, key=len, reverse=True):  # one key may hold another
        text = text.replace(key, "[key]")
    return encodable(text)


def describe(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:
        message = ""
    return redact(f"{type(error).__name__}: {message}".removesuffix(": "))
