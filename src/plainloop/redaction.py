"""Keeping the keys that models were given out of errors, logs and the journal."""

from plainloop.text import encodable

_keys: set[str] = set()


def conceal(key: str) -> None:
    # Anything shorter is a placeholder, and blanking it would garble ordinary words.
    if len(key) >= 8:
        _keys.add(key)


def redact(text: str) -> str:
    for key in tuple(_keys):
        text = text.replace(key, "[key]")
    return encodable(text)


def describe(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:
        message = ""
    return redact(f"{type(error).__name__}: {message}".removesuffix(": "))
