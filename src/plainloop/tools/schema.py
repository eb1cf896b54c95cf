"""From a Python type or a JSON Schema to a schema for the model and a check of what it sends."""

import functools
import math
import typing
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import msgspec

from plainloop._util.json_repair import parse_json
from plainloop.errors import SetupError
from plainloop.messages import Json

_PLAIN = (str, int, float, bool, NoneType, None, Any, list, dict)
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs")
_DATA = ("default", "enum", "const", "examples")


class Validator(NamedTuple):
    schema: Json
    convert: Callable[[Any], Any]  # from parsed JSON; raises ValueError that says what is wrong


def validator_for_type(annotation: Any) -> Validator:
    """The latest are kept, for agents that are built for each request. Do not change its schema."""
    try:
        hash(annotation)
    except TypeError:
        return _of_type.__wrapped__(annotation, "")
    return _of_type(annotation, repr(annotation))


@functools.lru_cache(1024)
def _of_type(annotation: Any, spelling: str) -> Validator:
    """`spelling` keeps apart types that are equal but for their order, such as two unions."""
    # Importing pydantic would take a quarter of a cold start, so it waits until a type needs it.
    if _is_plain(annotation):
        try:
            return _plain_shape(annotation)
        except TypeError:  # a union that msgspec cannot tell apart
            pass
    return _pydantic_shape(annotation)


def validator_for_schema(what: str, schema: Json) -> Validator:
    import jsonschema_rs

    try:
        schema = msgspec.json.decode(msgspec.json.encode(schema))
        validator = jsonschema_rs.validator_for(schema, retriever=_never_fetch)
    except (TypeError, ValueError, jsonschema_rs.ReferencingError) as error:
        cause = str(error).splitlines()[0]
        raise SetupError(
            f"Correct the JSON Schema of {what}, which is not valid: {cause}"
        ) from None

    def convert(value: Any) -> Any:
        problems = [_problem(e.instance_path, e.message) for e in validator.iter_errors(value)]
        if problems:
            raise ValueError("; ".join(problems[:5]))
        return msgspec.json.decode(msgspec.json.encode(value))  # a copy, for the tool to keep

    return Validator(schema, convert)


def validator_for_arguments(tool: str, schema: Json) -> Validator:
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise SetupError(f'The JSON Schema of {tool} must be a dict with "type": "object".')
    return validator_for_schema(tool, {"type": "object", "properties": {}} | schema)


def _never_fetch(uri: str) -> Any:
    raise ValueError("a $ref must point inside the schema")


def _is_plain(annotation: Any, outer: tuple[Any, ...] = ()) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return all(type(value) in (str, int) for value in arguments)
    if origin is Annotated:
        notes = all(isinstance(note, str | msgspec.Meta) for note in arguments[1:])
        return notes and _is_plain(arguments[0], outer)
    if typing.is_typeddict(annotation) and annotation not in outer:
        fields = typing.get_type_hints(annotation, include_extras=True).values()
        return all(_is_plain(field, (*outer, annotation)) for field in fields)
    if origin in (list, dict, Union, UnionType, typing.Required, typing.NotRequired):
        return all(_is_plain(argument, outer) for argument in arguments)
    return annotation in _PLAIN or isinstance(annotation, type(msgspec.Struct))


def _plain_shape(annotation: Any) -> Validator:
    schema = _tidy(msgspec.json.schema(annotation))
    decoder = msgspec.json.Decoder(annotation, strict=False)  # "149" is 149; nothing is guessed

    def convert(value: Any) -> Any:
        try:
            return _finite(decoder.decode(msgspec.json.encode(value)))
        except msgspec.ValidationError as error:
            choices = f" (one of {schema['enum']})" if "enum" in schema else ""
            raise ValueError(f"{error}{choices}") from None

    return Validator(schema, convert)


def _finite(value: Any) -> Any:
    """The text "nan" would slip past every "amount > 100"."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("Expected a finite number")
    if isinstance(value, (list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            _finite(item)
    return value


def _pydantic_shape(annotation: Any) -> Validator:
    import pydantic

    config = pydantic.ConfigDict(allow_inf_nan=False, extra="forbid", populate_by_name=True)
    holder = pydantic.create_model("Holder", __config__=config, value=(annotation, ...))
    whole = _tidy(holder.model_json_schema())
    [schema] = whole["properties"].values()

    def convert(value: Any) -> Any:
        try:
            return vars(holder.model_validate_json(msgspec.json.encode({"value": value})))["value"]
        except pydantic.ValidationError as error:
            problems = [_problem(e["loc"][1:], e["msg"]) for e in error.errors()[:5]]
            raise ValueError("; ".join(problems)) from None

    return Validator(schema | {key: whole[key] for key in ["$defs"] if key in whole}, convert)


def _problem(path: typing.Iterable[object], message: str) -> str:
    return f"{'.'.join(map(str, path))}: {message[:300]}".removeprefix(": ")


def _tidy(schema: Json) -> Json:
    """Without titles, and with references written out: small models and some providers need it."""
    definitions: Json = schema.pop("$defs", {})
    recursive: Json = {}

    def walk(node: Any, inside: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [walk(item, inside) for item in node]
        if not isinstance(node, dict):
            return node
        tidy: Json = {}
        for key, value in node.items():
            if key in _NAMED_SCHEMAS:
                tidy[key] = {name: walk(item, inside) for name, item in value.items()}
            elif key not in ("title", "discriminator"):
                tidy[key] = value if key in _DATA else walk(value, inside)
        if "enum" in tidy and all(isinstance(choice, str) for choice in tidy["enum"]):
            tidy["type"] = "string"
        name = tidy.get("$ref", "").rpartition("/")[2]
        if name in definitions and name not in inside:
            del tidy["$ref"]
            return walk(definitions[name], (*inside, name)) | tidy
        if name in definitions and name not in recursive:
            recursive[name] = {}
            recursive[name] = walk(definitions[name], (name,))
        return tidy

    tidied: Json = walk(schema, ())
    return tidied | ({"$defs": recursive} if recursive else {})


class Output:
    def __init__(self, kind: Any) -> None:
        """`kind` is a type or a JSON Schema."""
        if isinstance(kind, dict):
            self._shape = validator_for_schema("the output", kind)
        else:
            try:
                self._shape = validator_for_type(kind)
            except Exception as error:
                raise SetupError(
                    f"output must be a type that JSON can hold, not {kind!r}."
                ) from error
        self.schema = self._shape.schema

    def parse(self, text: str) -> Any:
        """The validated answer, or ValueError with words for the model."""
        try:
            value = parse_json(text)
        except ValueError:
            if self.schema.get("type") != "string":
                raise ValueError("it is not JSON alone") from None
            value = text.strip()  # a choice or a date, without its quotes
        try:
            return self._shape.convert(value)
        except Exception as error:  # a user's validator may raise anything
            raise ValueError(str(error)) from None
