"""Remove what is private from text that will be shown to strangers."""

import re
from collections.abc import Iterable

from plainloop._util.redaction import redact

_DOMAINS = "com|net|org|edu|gov|dev|app|cloud|internal|intranet|local|lan|corp|svc|test|[a-z]{2}"
_REST = r"""[^\s"'<>()]*[^\s"'<>().,:;]"""  # up to a space, without the sentence's punctuation
# In this order, since a URL holds a host and a path.
_PRIVATE = {
    rf"\b[a-z][a-z0-9+]*://{_REST}": "[url]",
    r"\b[\w.+-]+@[\w-]+(\.[\w-]+)+": "[email]",
    rf"\barn:{_REST}|\bprojects/{_REST}": "[id]",
    rf"(\b[a-z]:[\\/]|\\\\|(?<![\w\]/])(~|\.\.?)?/(?=[\w.])){_REST}": "[path]",
    r"\b\d{1,3}(\.\d{1,3}){3}(:\d+)?|(?<![\w:])([0-9a-f]{0,4}:){2,7}[0-9a-f]{1,4}\b": "[host]",
    rf"\b([\w-]+\.)+({_DOMAINS})\b(?![-.]\w)(:\d+)?|\b[a-z][\w.-]*:\d{{2,5}}\b(?![-.]\w)": "[host]",
    # Providers quote part of a key that they refuse.
    r"[\w-]*\*{3,}[\w-]*|\b(sk|gsk|xai|org|proj)[-_][\w.-]{6,}|(?<=bearer )\S+": "[key]",
    r"\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|[\w-]*(?=[a-z]*\d)[a-z0-9]{16,}[\w-]*": "[id]",
    r"\b(acct|account|user|team|ak)[-_][a-z]*\d[\w-]{4,}|\b\d{10,}\b": "[id]",
}


def anonymize(text: str, private: Iterable[str] = ()) -> str:
    """Blank out keys, addresses, paths and account ids, and each of the `private` values."""
    text = redact(text)
    for value in sorted(filter(None, private), key=len, reverse=True):
        # The rest of a URL or a path that holds the value is private too.
        whole = rf"(\w+://)?(?<![a-z0-9]){re.escape(value)}(?![a-z0-9])([:/\\]{_REST})?"
        text = re.sub(whole, "[private]", text, flags=re.IGNORECASE | re.ASCII)
    for pattern, label in _PRIVATE.items():
        text = re.sub(pattern, label, text, flags=re.IGNORECASE | re.ASCII)
    return text
