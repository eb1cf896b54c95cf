"""Whatever a tool returns, as text that a model can read. This never fails."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator
from datetime import datetime
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

import msgspec

from plainloop._util.text import encodable
from plainloop.messages import Media

MAX_CHARACTERS = 100_000_000

_SEQUENCES = (list, tuple, Iterator)
_MISSING_TIME = b'"0001-01-01T00:00:00"'  # how the encoder writes the NaT of pandas


class Rendered(NamedTuple):
    text: str
    is_json: bool = False
    media: tuple[Media, ...] = ()


def render(value: Any) -> Rendered:
    """Turn a result into text, and into valid JSON where it is not text already."""
    if isinstance(value, Media):
        value = [value]
    if isinstance(value, (list, tuple)) and Media in map(type, value):
        texts = (repr(item) if isinstance(item, Media) else render(item).text for item in value)
        media = tuple(item for item in value if isinstance(item, Media))
        return Rendered("\n".join(texts), media=media)
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    found: list[Media] = []
    if isinstance(value, str):
        text, is_json = encodable(str.__str__(value)), False
    else:
        try:
            text, is_json = _to_json(value, found), True
        except Exception:  # it is circular, or one of its own methods raised
            text, is_json = _safe_repr(value), False
    if len(text) > MAX_CHARACTERS:
        note = f"[Cut at {MAX_CHARACTERS:,} of {len(text):,} characters.]"
        return Rendered(f"{text[:MAX_CHARACTERS]}\n{note}", media=tuple(found))
    return Rendered(text, is_json, tuple(found))


def _to_json(value: Any, media: list[Media]) -> str:
    with contextlib.suppress(Exception):
        data = msgspec.json.encode(value)
        if msgspec.json.decode(data) == value:  # it is plain JSON, as most results are
            return data.decode()
    value = _unpack(value, media)
    with contextlib.suppress(Exception):
        data = _encode(value, "utf8")
        if _MISSING_TIME not in data:
            return data.decode()
    value = _repair(value)
    with contextlib.suppress(Exception):
        return _encode(value, "utf8").decode()
    return _encode(value, "base64").decode()


def _unpack(value: Any, media: list[Media]) -> Any:
    """Read out iterators, which may be needed twice, and move attachments into `media`."""
    if isinstance(value, dict):
        return {key: _unpack(item, media) for key, item in value.items()}
    if isinstance(value, _SEQUENCES):
        return [_unpack(item, media) for item in value]
    if isinstance(value, Media):
        media.append(value)
        return repr(value)
    return value


def _encode(value: Any, bytes_mode: Literal["utf8", "base64"]) -> bytes:
    import pydantic_core  # slow to import

    # JSON has no NaN or Infinity. As strings, they still say what they are.
    data = pydantic_core.to_json(
        value, bytes_mode=bytes_mode, inf_nan_mode="strings", fallback=_simplify
    )
    if b"NaN" in data or b"Infinity" in data:  # a pydantic model may ask to have them bare
        return pydantic_core.to_json(pydantic_core.from_json(data), inf_nan_mode="strings")
    return data


def _simplify(value: Any) -> Any:
    """Turn a value that the encoder does not know into one that it does."""
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if hasattr(value, "dtype") and _holds_numpy_times(value.dtype):
        return _numpy_times(value)
    for method in ("to_dict", "tolist"):  # tables and arrays
        if callable(getattr(value, method, None)):
            return getattr(value, method)()
    if hasattr(value, "keys"):  # a mapping, or a database row
        return dict(value)
    return list(value) if isinstance(value, Collection) else str(value)


def _holds_numpy_times(dtype: Any) -> bool:
    if names := getattr(dtype, "names", None):  # records
        return any(_holds_numpy_times(dtype[name].base) for name in names)
    return getattr(dtype, "kind", None) in ("m", "M")


def _numpy_times(value: Any) -> Any:
    """Write dates and durations with their units, where `tolist` would give bare integers."""
    if hasattr(value, "to_dict"):  # a column of pandas, whose items know their units
        return value.to_dict()
    if value.ndim:
        return list(value)
    scalar = value[()]
    if names := scalar.dtype.names:
        return [scalar[name] for name in names]
    return None if scalar != scalar else str(scalar)  # "2026-03-14T09:30" or "90 minutes"


def _repair(value: Any) -> Any:
    """Replace what the encoder refuses or misreads: lone surrogates, and a missing time."""
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, datetime):
        return None if value != value else value
    if isinstance(value, dict):
        return {_repair(key): _repair(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return tuple(map(_repair, value))
    if isinstance(value, PurePath):
        return encodable(str(value))
    if dataclasses.is_dataclass(value):
        return {f.name: _repair(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if hasattr(value, "to_dict") or hasattr(value, "tolist"):
        return _repair(_simplify(value))
    return value


def _safe_repr(value: Any) -> str:
    try:
        return encodable(repr(value))
    except Exception:
        return f"<{type(value).__name__}>"
