"""Joining the arguments of a streamed call, among a server's placeholders and repeats."""

import json
from itertools import pairwise

import msgspec

PLACEHOLDERS = ("{}", "null", '""')


def join_arguments(pieces: list[str]) -> str:
    """Join the pieces of one call. What is cut off, or could be read in two ways, stays invalid."""
    joined = "".join(pieces)
    if (len(pieces) < 2 and "}{" not in joined) or is_json(joined):
        return joined
    if whole := _only_value(joined):
        return whole
    if pieces[0].strip() in PLACEHOLDERS:
        pieces = pieces[1:]
    # Each piece may hold all the text so far.
    grows = all(later.startswith(earlier) for earlier, later in pairwise(pieces))
    return pieces[-1] if grows and is_json(pieces[-1]) else "".join(pieces)


def is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _only_value(text: str) -> str:
    """Return the value of a row of JSON values that are all the same, placeholders apart."""
    decoder, found = json.JSONDecoder(strict=False), {}
    while text := text.lstrip():
        try:
            value, end = decoder.raw_decode(text)
        except (ValueError, RecursionError):
            return ""
        if (spelling := json.dumps(value, sort_keys=True)) not in PLACEHOLDERS:
            found[spelling] = text[:end]
        text = text[end:]
    return "" if len(found) > 1 else next(iter(found.values()), "{}")
