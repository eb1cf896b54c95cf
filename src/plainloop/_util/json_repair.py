"""Reading the JSON that models write. Nothing is guessed, so text that was cut off never parses."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import msgspec

MAX_DEPTH = 100
PLACEHOLDERS = ("{}", "null", '""')  # what a server sends for arguments that it does not have
ANY_TYPE = frozenset(["object", "array", "string", "number", "boolean", "null"])
TIME_FORMATS = {  # of JSON Schema, each with an example
    "date": "2026-03-14",
    "date-time": "2026-03-14T09:30:00+08:00",
    "time": "09:30:00",
    "duration": "PT1H30M",
}

_Visit = Callable[[Any, list[Any]], Any]  # of a scalar and the schemas that it may fit

_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")
_FENCE = re.compile(r"```[a-zA-Z]*(.*)```", re.DOTALL)
# Strings are matched whole, so that nothing inside one is taken for punctuation. The closing
# quote is optional to keep the scan linear; a string without one is left as it is, and fails.
_TOKEN = re.compile(
    r""" "(?:[^"\\]|\\.)*+"? | '((?:[^'\\]|\\.)*+)(')? | (?<=[^\s\[{,])\s*+,(?=\s*+[}\]])
    | \b(?:True|False|None)\b """,
    re.DOTALL | re.VERBOSE,
)
_IN_SINGLE_QUOTES = re.compile(r'\\.|"', re.DOTALL)
_REPLACEMENTS = {"True": "true", "False": "false", "None": "null", "\\'": "'", '"': '\\"'}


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
    value = json.loads(_TOKEN.sub(_repair_token, text), strict=False)
    # The lenient parser lets NaN and half characters through, which the journal cannot hold.
    return msgspec.json.decode(json.dumps(value, allow_nan=False))


def _repair_token(token: re.Match[str]) -> str:
    if token[2]:
        inside = _IN_SINGLE_QUOTES.sub(lambda m: _REPLACEMENTS.get(m[0], m[0]), token[1])
        return f'"{inside}"'
    if token[0][0] in "\"'":
        return token[0]
    return _REPLACEMENTS.get(token[0], "")


def _check_depth(value: Any) -> None:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH):
        inside = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for item in inside for child in item if isinstance(child, dict | list)]
        if not level:
            return
    raise ValueError("it is nested too deeply")


def join_arguments(pieces: list[str]) -> str:
    """Join a streamed call, without a server's placeholders and repeats. Nothing is guessed."""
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


class SchemaWalker:
    """Walks a value that a model has sent beside its JSON Schema, through references and unions."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._root = schema
        self._types: dict[int, frozenset[str]] = {}  # by the id of a part of the schema

    def decode_strings(self, value: Any) -> Any:
        """Decode the objects and lists that were sent as strings of JSON, where no string fits."""
        return self._walk(value, [self._root], self._decode_string, depth=0)

    def refuse_times_without_unit(self, value: Any) -> None:
        """Raise ValueError for a bare number where only a date, a time or a duration fits."""
        self._walk(value, [self._root], self._check_time, depth=0)

    def refuse_numbers_without_end(self, value: Any) -> None:
        """Raise ValueError for "nan" or "inf" where a number fits and a string does not."""
        self._walk(value, [self._root], self._check_finite, depth=0)

    def types_of(self, schema: Any) -> frozenset[str]:
        """Find the JSON types that the schema, or a part of it, allows."""
        if not isinstance(schema, dict):
            return frozenset() if schema is False else ANY_TYPE
        if id(schema) not in self._types:
            self._types[id(schema)] = ANY_TYPE  # for a schema that refers to itself
            types = _declared_types(schema)
            for part in self._required_parts(schema):
                types &= self.types_of(part)
            if options := _options(schema):
                types &= self._types_of_any(options)
            self._types[id(schema)] = types
        return self._types[id(schema)]

    def _walk(self, value: Any, schemas: list[Any], visit: _Visit, *, depth: int) -> Any:
        """Copy a value that may fit any of `schemas`, passing each scalar in it through `visit`."""
        if not schemas or depth > MAX_DEPTH:
            return value
        if not isinstance(value, dict | list):
            value = visit(value, schemas)
        if not isinstance(value, dict | list):
            return value
        parts = self._parts_for(value, schemas)
        if isinstance(value, list):
            return [
                self._walk(item, list(_item_schemas(parts, index)), visit, depth=depth + 1)
                for index, item in enumerate(value)
            ]
        return {
            name: self._walk(item, list(_property_schemas(parts, name)), visit, depth=depth + 1)
            for name, item in value.items()
        }

    def _types_of_any(self, schemas: list[Any]) -> frozenset[str]:
        return frozenset().union(*map(self.types_of, schemas))

    def _decode_string(self, text: Any, schemas: list[Any]) -> Any:
        types = self._types_of_any(schemas)
        if not isinstance(text, str) or "string" in types:
            return text
        try:
            value = parse_json(text)
            if isinstance(value, str):  # encoded twice
                value = parse_json(value)
        except ValueError:
            return text
        is_wanted_object = isinstance(value, dict) and "object" in types
        is_wanted_list = isinstance(value, list) and "array" in types
        return value if is_wanted_object or is_wanted_list else text

    def _check_finite(self, value: Any, schemas: list[Any]) -> Any:
        is_word = str(value).strip(" +-").lower() in ("nan", "inf", "infinity")
        if is_word and "string" not in self._types_of_any(schemas):
            raise ValueError("Expected a finite number")
        return value

    def _check_time(self, value: Any, schemas: list[Any]) -> Any:
        if not _NUMBER.fullmatch(str(value)) or "number" in self._types_of_any(schemas):
            return value
        parts = self._parts_for(value, schemas)
        formats = [part.get("format") for part in parts if part.get("type") == "string"]
        if formats and all(name in TIME_FORMATS for name in formats):
            example = TIME_FORMATS[str(formats[0])]
            raise ValueError(f'{value} has no unit, so write it in ISO 8601, such as "{example}"')
        return value

    def _parts_for(self, value: Any, schemas: list[Any]) -> list[dict[str, Any]]:
        """Collect the schemas that may describe a value, through references and unions."""
        found: dict[int, dict[str, Any]] = {}
        waiting = list(schemas)
        while waiting:
            schema = waiting.pop()
            if isinstance(schema, dict) and id(schema) not in found and _tag_fits(value, schema):
                found[id(schema)] = schema
                waiting += self._required_parts(schema) + _options(schema)
        return list(found.values())

    def _required_parts(self, schema: dict[str, Any]) -> list[Any]:
        parts = list(schema.get("allOf", ()))
        reference = schema.get("$ref", "")
        if reference == "#" or reference.startswith("#/"):
            target: Any = self._root
            for step in reference.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                if isinstance(target, list):
                    target = {str(index): item for index, item in enumerate(target)}
                target = target.get(key, {})
            parts.append(target)
        return parts


def _declared_types(schema: dict[str, Any]) -> frozenset[str]:
    declared = schema.get("type", ANY_TYPE)
    names = [declared] if isinstance(declared, str) else declared
    types = frozenset("number" if name == "integer" else name for name in names)
    choices = _choices(schema)
    if choices and not any(isinstance(choice, str) for choice in choices):
        return types - {"string"}
    return types


def _options(schema: dict[str, Any]) -> list[Any]:
    return [*schema.get("anyOf", ()), *schema.get("oneOf", ())]


def _choices(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def _tag_fits(value: Any, schema: dict[str, Any]) -> bool:
    """Rule out the member of a tagged union whose tag the value does not have."""
    if not isinstance(value, dict):
        return True
    for name, field in schema.get("properties", {}).items():
        choices = _choices(field)
        if len(choices) == 1 and name in value and value[name] != choices[0]:
            return False
    return True


def _item_schemas(parts: list[dict[str, Any]], index: int) -> Iterator[Any]:
    for part in parts:
        by_position, rest = part.get("prefixItems", []), part.get("items")
        if isinstance(rest, list):  # a tuple, in the older drafts
            by_position, rest = rest, part.get("additionalItems")
        if index < len(by_position):
            yield by_position[index]
        elif rest is not None:
            yield rest


def _property_schemas(parts: list[dict[str, Any]], name: str) -> Iterator[Any]:
    for part in parts:
        if name in part.get("properties", {}):
            yield part["properties"][name]
            continue
        # Any pattern may be the one that matches, so a string is decoded only if all agree.
        yield from part.get("patternProperties", {}).values()
        if "additionalProperties" in part:
            yield part["additionalProperties"]
