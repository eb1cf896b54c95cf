"""Keys that come from a function, such as tokens that expire."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from plainloop._util.aio import call_either
from plainloop._util.redaction import conceal
from plainloop.errors import ModelError

KeyFunction = Callable[[], str | Awaitable[str]]

TIMEOUT = 60


class Key:
    """A key, which is kept out of errors and logs for as long as this object lives."""

    def __init__(self, text: str) -> None:
        self.text = text
        conceal(text, self)


_recent: deque[Key] = deque(maxlen=64)  # a key may be quoted after its request has ended


async def fetch_key(function: KeyFunction) -> Key:
    """Call a user's `api_key` function, which may block or be async. Raises ModelError."""
    try:
        async with asyncio.timeout(TIMEOUT):
            text = await call_either(function)
    except Exception as error:
        # Its message could quote a secret that we have never seen, and so cannot hide.
        problem = f"The api_key function raised {type(error).__name__}: call it to see why."
        raise ModelError(problem, "transient", blames_prompt=False) from None
    text = text.strip() if isinstance(text, str) else ""
    if not (text and text.isascii() and text.isprintable()):
        problem = "The api_key function must return the key, as one line of ASCII text."
        raise ModelError(problem, blames_prompt=False)
    key = next((key for key in list(_recent) if key.text == text), None)
    if key is None:
        key = Key(text)
        _recent.append(key)
    return key
