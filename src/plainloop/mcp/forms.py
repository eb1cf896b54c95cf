"""A server's form, as questions that a user can answer one at a time in plain words."""

import math
import re
from typing import Any

import jsonschema
import msgspec

from plainloop._util.text import one_line, printable
from plainloop.messages import Json

MAX_FIELDS = 50
MAX_MESSAGE_CHARACTERS = 4000

_YES = {"yes", "y", "ok", "true", "accept", "是", "是的", "好", "好的", "对", "确认", "同意"}
_NO = {"no", "n", "false", "否", "不", "不是", "不要"}
_DECLINE = {"decline", "cancel", "拒绝", "取消"}
_SKIP = {"skip", "跳过"}
# The checks that the protocol allows. A server's `pattern` or `$ref` is never followed.
_LIMITS = ("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems")
_KINDS = {"boolean": "yes or no", "integer": "a whole number", "number": "a number"}


class Field(msgspec.Struct, omit_defaults=True):
    name: str
    required: bool
    type: str = "string"
    title: str | None = None
    description: str | None = None
    format: str | None = None
    default: Any = None
    choices: list[tuple[Any, str]] = []  # each value, and its title
    limits: dict[str, int | float] = {}

    def describe(self) -> str:
        hints = [_KINDS.get(self.type) or self.format or ""]
        if self.choices:
            how_many = "any of" if self.type == "array" else "one of"
            hints = [f"{how_many}: {', '.join(title for _, title in self.choices)}"]
        if self.default is not None:
            hints.append(f'"skip" for {self.default}')
        elif not self.required:
            hints.append('or "skip"')
        label = ": ".join(filter(None, [self.title or self.name, self.description]))
        hint = "; ".join(filter(None, hints))
        return one_line(f"{label} ({hint})" if hint else label, 1000)

    def read(self, given: Any) -> Any:
        """Convert an answer, or raise ValueError. None leaves the field out."""
        if given is None or _word(given) in _SKIP:
            if self.required and self.default is None:
                raise ValueError(f"{self.title or self.name} is required")
            return self.default
        value = self._parse(given.strip()) if isinstance(given, str) else given
        schema: Json = {"type": self.type, **self.limits}
        if self.choices:
            among = {"enum": [each for each, _ in self.choices]}
            schema |= {"items": among} if self.type == "array" else among
        for error in jsonschema.Draft202012Validator(schema).iter_errors(value):
            raise ValueError(error.message)
        return value

    def _parse(self, text: str) -> Any:
        """Read text as this type. What cannot be read stays text, and so fails the check."""
        if self.type == "array":
            return [self._choose(part) for part in self._split(text)]
        if self.type == "boolean":
            return True if _word(text) in _YES else False if _word(text) in _NO else text
        if self.type in ("integer", "number"):
            return _number(text)
        return self._choose(text)

    def _split(self, text: str) -> list[str]:
        """Split a list at its commas, but not at those that are inside a choice."""
        names = {str(name) for choice in self.choices for name in choice if name}
        whole = map(re.escape, sorted(names, key=len, reverse=True))
        item = "|".join([*whole, "[^,，、]+"])
        parts = re.findall(rf"\s*({item})\s*(?:[,，、]|$)", text, re.IGNORECASE)
        return [part.strip() for part in parts if part.strip()]

    def _choose(self, text: str) -> Any:
        if any(value == text for value, _ in self.choices):
            return text
        for value, title in self.choices:
            if text.casefold() in (str(value).casefold(), title.casefold()):
                return value
        return text


class Form(msgspec.Struct):
    """A form that is being filled in. One with no fields asks only for a yes or a no."""

    message: str
    fields: list[Field]  # those still to be asked
    values: Json = {}
    action: str = ""  # once it is complete: "accept" or "decline"
    problem: str = ""  # with the last answer

    def question(self, server: str) -> str:
        """Word the next question so that it cannot pass for the agent's own."""
        lines = [f"That answer does not fit: {self.problem}."] if self.problem else []
        lines.append(f"The MCP server {server} asks: {self.message}")
        lines.append(self.fields[0].describe() if self.fields else "(yes or no)")
        return printable("\n".join(lines))

    def take(self, answer: Any) -> None:
        """Fill the next field, or with a dict all that remain. Note an answer that does not fit."""
        self.problem = ""
        try:
            if _word(answer) in _DECLINE and not self._offers(answer):
                self.action = "decline"
            elif isinstance(answer, dict):
                self._fill(self.fields, answer)
            elif self.fields:
                self._fill(self.fields[:1], {self.fields[0].name: answer})
            elif answer is True or _word(answer) in _YES:
                self.action = "accept"
            elif answer is False or _word(answer) in _NO:
                self.action = "decline"
            else:
                raise ValueError("say yes or no")
        except ValueError as error:
            self.problem = one_line(str(error), 300)

    def _offers(self, answer: str) -> bool:
        choices = self.fields[0].choices if self.fields else []
        return any(_word(answer) in (_word(value), _word(title)) for value, title in choices)

    def _fill(self, fields: list[Field], given: Json) -> None:
        if unknown := given.keys() - {field.name for field in fields}:
            raise ValueError(f"there is no field {min(unknown)!r} to fill")
        values = {field.name: field.read(given.get(field.name)) for field in fields}
        self.values |= {name: value for name, value in values.items() if value is not None}
        self.fields = self.fields[len(fields) :]
        if not self.fields:
            self.action = "accept"


def read_form(message: str, schema: Json) -> Form:
    """Read a server's request, or raise ValueError if the protocol does not allow it."""
    try:
        properties, required = schema.get("properties", {}), schema.get("required") or ()
        if len(properties) > MAX_FIELDS:
            raise ValueError(f"it has more than {MAX_FIELDS} fields")
        fields = [_field(name, each, name in required) for name, each in properties.items()]
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError("its schema is malformed") from error
    return Form(message[:MAX_MESSAGE_CHARACTERS], fields)


def _field(name: str, schema: Json, required: bool) -> Field:
    kind = schema.get("type", "string")
    if kind not in ("string", "array", *_KINDS):
        raise ValueError(f"its field {name} is of the type {kind}")
    choices = _choices(schema.get("items", {}) if kind == "array" else schema)
    limits = {key: schema[key] for key in _LIMITS if schema.get(key) is not None}
    read = {"name": name, "required": required, "choices": choices, "limits": limits}
    return msgspec.convert(schema | read, Field)


def _choices(schema: Json) -> list[tuple[Any, str]]:
    if values := schema.get("enum"):
        return list(zip(values, map(str, schema.get("enumNames") or values), strict=True))
    options = schema.get("oneOf") or schema.get("anyOf") or ()
    constants = [each for each in options if "const" in each]
    return [(each["const"], str(each.get("title", each["const"]))) for each in constants]


def _number(text: str) -> int | float | str:
    for kind in (int, float):
        try:
            if math.isfinite(number := kind(text)):
                return number
        except (ValueError, OverflowError):
            continue
    return text


def _word(answer: Any) -> str:
    return answer.strip().rstrip(".!。！").casefold() if isinstance(answer, str) else ""
