"""Making a model's calls sound: arguments parsed, and ids plain and distinct."""

import re
from collections.abc import Collection

from plainloop.messages import Call
from plainloop.tools.repair import parse_json

CUT_OFF = "(cut off at the output limit)"

# Ids end up in commands and URLs that people run, so a model does not get to pick odd ones.
_PLAIN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,63}")


def with_distinct_ids(calls: list[Call], taken: Collection[str]) -> tuple[Call, ...]:
    """Providers repeat and omit ids. Theirs is kept only if it is plain and new."""
    found: dict[str, Call] = {}
    number = len(taken)
    for call in calls:
        while call.id in taken or call.id in found or not _PLAIN_ID.fullmatch(call.id):
            number += 1
            call = call.replace(id=f"call_{number}")
        found[call.id] = call
    return tuple(found.values())


def parsed(call: Call) -> Call:
    if call.unparsed is None:
        return call
    try:
        arguments = parse_json(call.unparsed)
        if isinstance(arguments, str):  # encoded twice
            arguments = parse_json(arguments)
    except ValueError:
        return call
    return Call(call.name, arguments, call.id) if isinstance(arguments, dict) else call
