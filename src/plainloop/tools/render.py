"""Whatever a tool returns, as text that a model can read. This never fails."""

from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec
import pydantic_core

from plainloop._util.text import encodable
from plainloop.messages import Media

MAX_CHARACTERS = 100_000_000


class Rendered(NamedTuple):
    text: str
    is_json: bool = False
    media: tuple[Media, ...] = ()


def render(value: Any) -> Rendered:
    if isinstance(value, Media):
        value = [value]
    if isinstance(value, (list, tuple)) and Media in map(type, value):
        texts = (repr(item) if isinstance(item, Media) else render(item).text for item in value)
        return Rendered("\n".join(texts), False, tuple(m for m in value if isinstance(m, Media)))
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    text, is_json = (
        (encodable(str.__str__(value)), False) if isinstance(value, str) else _spell(value)
    )
    if len(text) > MAX_CHARACTERS:
        text = f"{text[:MAX_CHARACTERS]}\n[Cut at {MAX_CHARACTERS:,} of {len(text):,} characters.]"
    return Rendered(text, is_json)


def _spell(value: Any) -> tuple[str, bool]:
    for bytes_mode in ("utf8", "base64"):
        try:
            return pydantic_core.to_json(
                value, bytes_mode=bytes_mode, fallback=_simpler
            ).decode(), True
        except Exception:  # it holds binary data, or is circular, or one of its own methods raised
            continue
    try:
        return encodable(repr(value)), False
    except Exception:
        return f"<{type(value).__name__}>", False


def _simpler(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    for method in ("to_dict", "tolist"):  # tables and arrays
        if callable(getattr(value, method, None)):
            return getattr(value, method)()
    if hasattr(value, "keys"):  # a mapping, or a database row
        return dict(value)
    return list(value) if isinstance(value, Collection) else str(value)
