"""What makes two calls the same, however the model spells their arguments."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from typing import Any

import msgspec

from plainloop._util.text import short_hash
from plainloop.messages import Json
from plainloop.tools.render import render
from plainloop.tools.tool import Tool


def signature_of(tool: Tool, arguments: Json) -> str:
    """Hash a call alike whether it says 149, 149.0 or "149", or spells out a default."""
    return _hash(tool, arguments, list(arguments))


def effect_of(tool: Tool, arguments: Json) -> str | None:
    """Hash the arguments that the tool's `once` names. Return None if it names none."""
    if isinstance(tool.once, bool):
        return None
    return _hash(tool, arguments, [name for name in tool.once if name in arguments])


def _hash(tool: Tool, arguments: Json, names: Sequence[str]) -> str:
    first, second = tool.validate(arguments), tool.validate(arguments)
    given = {}
    for name in names:
        text = _spell(first[name])
        if text != (again := _spell(second[name])):
            text = _spell(_steady(json.loads(text), json.loads(again), arguments[name]))
        if "*****" in text:  # a model's field hides its value
            text = _spell(arguments[name])
        if text not in _spell_default(tool, arguments, name):
            given[name] = text
    return short_hash(json.dumps([tool.name, given], sort_keys=True))


def _steady(first: Any, second: Any, given: Any) -> Any:
    """Put what was given in place of each part that varies, such as a default that is a new id."""
    if first == second:
        return first
    forms = (first, second, given)
    if all(isinstance(form, dict) for form in forms):
        return {key: _steady(first[key], second.get(key), given.get(key)) for key in first}
    if all(isinstance(form, list) and len(form) == len(first) for form in forms):
        return list(map(_steady, *forms))
    return given


def _spell_default(tool: Tool, arguments: Json, name: str) -> list[str]:
    """Spell a parameter's default as the schema has it, and as the function gets it."""
    schema = tool.schema["properties"].get(name)
    default = schema.get("default") if isinstance(schema, dict) else None
    spellings = [_spell(default)]
    if name not in tool.schema.get("required", ()):
        others = {key: value for key, value in arguments.items() if key != name}
        with contextlib.suppress(ValueError, KeyError):
            spellings.append(_spell(tool.validate(others)[name]))
    return spellings


def _spell(value: Any) -> str:
    rendered = render(_normalized(value))
    plain = json.loads(rendered.text, parse_float=_number) if rendered.is_json else rendered.text
    return json.dumps(plain, sort_keys=True)


def _normalized(value: Any) -> Any:
    """Give equal values one form: a decimal or a time has several, and a set's order varies."""
    if hasattr(type(value), "model_fields"):  # a pydantic model
        value = dict(value)
    elif isinstance(value, msgspec.Struct):
        value = {"": value.__struct_config__.tag} | msgspec.structs.asdict(value)
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _normalized(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_normalized, value))
    if isinstance(value, set | frozenset):
        return sorted(map(_normalized, value), key=_spell)
    if isinstance(value, datetime) and value.utcoffset():
        with contextlib.suppress(OverflowError):
            return value.astimezone(UTC)
    return _plain_decimal(value) if isinstance(value, Decimal) else value


def _plain_decimal(value: Decimal) -> float | str:
    """Convert it to a float, unless that would lose digits and so make two values alike."""
    if Decimal(repr(float(value))) == value:
        return float(value)
    return str(value.normalize(Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)))


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
