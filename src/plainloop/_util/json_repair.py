"""Reading the JSON that models write. Nothing is guessed, so text that was cut off never parses."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

MAX_DEPTH = 100
ANY_TYPE = frozenset(["object", "array", "string", "number", "boolean", "null"])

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


class NestedJson:
    """Decodes the objects and lists that a model has sent as strings of JSON.

    A string is decoded only where the schema takes no string, so text always stays text.
    """

    def __init__(self, schema: dict[str, Any]) -> None:
        self._root = schema
        self._types: dict[int, frozenset[str]] = {}  # by the id of a part of the schema

    def decode(self, value: Any) -> Any:
        """Return a copy of the value with those strings decoded, at any depth."""
        return self._decode(value, [self._root], 0)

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
                types &= frozenset().union(*map(self.types_of, options))
            self._types[id(schema)] = types
        return self._types[id(schema)]

    def _decode(self, value: Any, schemas: list[Any], depth: int) -> Any:
        """Decode a value that may fit any one of `schemas`."""
        if not schemas or depth > MAX_DEPTH:
            return value
        if isinstance(value, str):
            value = _decode_string(value, frozenset().union(*map(self.types_of, schemas)))
        if not isinstance(value, dict | list):
            return value
        parts = self._parts_for(value, schemas)
        if isinstance(value, list):
            return [
                self._decode(item, list(_item_schemas(parts, index)), depth + 1)
                for index, item in enumerate(value)
            ]
        return {
            name: self._decode(item, list(_property_schemas(parts, name)), depth + 1)
            for name, item in value.items()
        }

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


def _decode_string(text: str, types: frozenset[str]) -> Any:
    if "string" in types:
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
