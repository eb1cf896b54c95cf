"""Whatever a tool returns, as text that a model can read. This never fails."""

import dataclasses
import enum
import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import msgspec

from plainloop.messages import Media
from plainloop.text import encodable

MAX_CHARACTERS = 100_000_000


class Rendered(NamedTuple):
    text: str
    is_json: bool = False
    media: tuple[Media, ...] = ()


def render(value: Any) -> Rendered:
    if isinstance(value, Media):
        value = [value]
    if isinstance(value, list | tuple) and any(isinstance(item, Media) for item in value):
        texts = (repr(item) if isinstance(item, Media) else render(item).text for item in value)
        return Rendered("\n".join(texts), False, tuple(m for m in value if isinstance(m, Media)))
    if isinstance(value, bytes):
        value = _simpler(value)
    text, is_json = (str.__str__(value), False) if isinstance(value, str) else _spell(value)
    if len(text) > MAX_CHARACTERS:
        text = f"{text[:MAX_CHARACTERS]}\n[Cut at {MAX_CHARACTERS:,} of {len(text):,} characters.]"
    return Rendered(encodable(text), is_json)


def _spell(value: Any) -> tuple[str, bool]:
    try:
        try:
            return _to_json(value), True
        except TypeError:
            return _to_json(_with_text_keys(value)), True
    except Exception:  # it is circular or too deep, or one of its own methods raised
        try:
            return repr(value), False
        except Exception:
            return f"<{type(value).__name__}>", False


def _simpler(value: Any) -> Any:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value).decode(errors="backslashreplace")
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    for method in ("model_dump", "isoformat", "to_dict", "tolist"):
        if callable(getattr(value, method, None)):
            return getattr(value, method)()
    if hasattr(value, "keys"):  # a mapping, or a database row
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return list(value) if isinstance(value, Collection) else str(value)


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_key(key): _with_text_keys(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_text_keys(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    return _with_text_keys(_simpler(value))


def _key(key: Any) -> str:
    return key if isinstance(key, str) else str(_with_text_keys(key))


_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_simpler).encode
