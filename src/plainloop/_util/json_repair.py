"""Reading the JSON that models write. Nothing is guessed, so text that was cut off never parses."""

import json
import re
from typing import Any

import msgspec

MAX_DEPTH = 100

_FENCE = re.compile(r"```[a-zA-Z]*(.*)```", re.DOTALL)
# Strings are matched whole, so that nothing inside one is taken for punctuation. The closing
# quote is optional to keep the scan linear; a string without one is left as it is, and fails.
_TOKEN = re.compile(
    r""" "(?:[^"\\]|\\.)*+"? | '((?:[^'\\]|\\.)*+)(')? | (?<=[^\s\[{,])\s*+,(?=\s*+[}\]])
    | \b(?:True|False|None)\b """,
    re.DOTALL | re.VERBOSE,
)
_IN_SINGLE_QUOTES = re.compile(r'\\.|"', re.DOTALL)
_SPELLINGS = {"True": "true", "False": "false", "None": "null", "\\'": "'", '"': '\\"'}


def parse_json(text: str) -> Any:
    """Parse JSON, forgiving a code fence, trailing commas, Python's spelling and raw newlines.

    Raises ValueError for anything else.
    """
    try:
        try:
            value = msgspec.json.decode(text)
        except msgspec.DecodeError:
            value = _parse_repaired(text.strip())
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if text.count("{") + text.count("[") > MAX_DEPTH:
        _check_depth(value)
    return value


def _parse_repaired(text: str) -> Any:
    if fenced := _FENCE.fullmatch(text):
        text = fenced[1]
    value = json.loads(_TOKEN.sub(_respell, text), strict=False)
    # The lenient parser lets NaN and half characters through, which the journal cannot hold.
    return msgspec.json.decode(json.dumps(value, allow_nan=False))


def _respell(token: re.Match[str]) -> str:
    if token[2]:
        return '"' + _IN_SINGLE_QUOTES.sub(lambda m: _SPELLINGS.get(m[0], m[0]), token[1]) + '"'
    if token[0][0] in "\"'":
        return token[0]
    return _SPELLINGS.get(token[0], "")


def _check_depth(value: Any) -> None:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH):
        inside = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for item in inside for child in item if isinstance(child, dict | list)]
        if not level:
            return
    raise ValueError("it is nested too deeply")
