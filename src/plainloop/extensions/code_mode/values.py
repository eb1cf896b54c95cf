"""A script's values as JSON. A small heap can stand for a vast tree, so size is checked first."""

import math
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

import pydantic_core

from plainloop._util.text import encodable

MAX_DEPTH = 50
MAX_INTEGER_BITS = 4096


@dataclass
class Allowance:
    """A number of characters that several values share."""

    limit: int
    used: int = 0

    def spend(self, characters: int) -> None:
        self.used += characters
        if self.used > self.limit:
            raise ValueError(f"pass the limit of {self.limit:,} characters")


def to_json(value: Any, allowance: Allowance, *, strict: bool, depth: int = 0) -> Any:
    """Convert a value, or raise ValueError. Unless `strict`, what JSON lacks becomes text."""
    if depth > MAX_DEPTH:
        raise ValueError(f"are nested more than {MAX_DEPTH} deep")
    allowance.spend(1)

    def convert(inner: Any) -> Any:
        return to_json(inner, allowance, strict=strict, depth=depth + 1)

    value = getattr(value, "attributes", value)  # of an instance of the script's own class
    if isinstance(value, dict):
        return {str(convert(key)): convert(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(convert, value))
    if isinstance(value, set | frozenset):  # its order differs from process to process
        return sorted(map(convert, value), key=repr)
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        raise ValueError("hold an integer that is too large")
    if isinstance(value, int | None) or (isinstance(value, float) and math.isfinite(value)):
        allowance.spend(len(str(value)))
        return value
    if isinstance(value, date | time | timedelta | Decimal):
        value = pydantic_core.to_jsonable_python(value)
    elif strict and not isinstance(value, str):
        raise ValueError(f"hold {repr(value)[:40]}, which JSON cannot")
    allowance.spend(len(str(value)))
    return encodable(str(value))
