"""From a Python type or a JSON Schema to a schema for the model and a check of what it sends."""

import contextlib
import dataclasses
import functools
import itertools
import json
import math
import re
import typing
from collections.abc import Callable, Iterable, Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import msgspec

from plainloop._util.json_repair import ANY_TYPE, TIME_FORMATS, SchemaWalker, parse_json
from plainloop.errors import SetupError
from plainloop.messages import Json

_PLAIN = (str, int, float, bool, NoneType, None, Any, list, dict)
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs")
_OBJECT = ("object", "OBJECT", "dict")
_DATA = ("default", "enum", "const", "examples")
_NOT_FINITE = re.compile(rb"nan|inf", re.IGNORECASE)
_OPENING = re.compile(r"\s*+(?:```[a-zA-Z]*\s*)?([{\[])")


class Validator(NamedTuple):
    schema: Json
    convert: Callable[[Any], Any]  # from parsed JSON; raises ValueError that says what is wrong


def validator_for_type(annotation: Any) -> Validator:
    """Return a type's validator. It is cached and shared, so do not change its schema."""
    try:
        hash(annotation)
    except TypeError:
        return _build_validator.__wrapped__(annotation, "")
    return _build_validator(annotation, repr(annotation))


@functools.lru_cache(1024)
def _build_validator(annotation: Any, written: str) -> Validator:
    """Build a validator. `written` keeps apart, in the cache, unions that differ only in order."""
    # Importing pydantic would take a quarter of a cold start, so it waits until a type needs it.
    validator = None
    if _is_plain(annotation):
        with contextlib.suppress(TypeError):  # a union that msgspec cannot tell apart
            validator = _msgspec_validator(annotation)
    validator = validator or _pydantic_validator(annotation)
    return _with_nested_json(validator)


def validator_for_schema(what: str, schema: Json) -> Validator:
    """Build a validator from a JSON Schema. `what` names its owner in an error."""
    from plainloop.tools import json_schema  # late, since few programs need it

    try:
        schema = msgspec.json.decode(msgspec.json.encode(schema))
        schema = json_schema.modernize(schema, names_draft="$schema" in schema)
        find_problems = json_schema.compile_schema(schema)
    except (TypeError, ValueError, RecursionError) as error:
        cause = str(error).splitlines()[0]
        raise SetupError(
            f"Correct the JSON Schema of {what}, which is not valid: {cause}"
        ) from None

    def convert(value: Any) -> Any:
        if problems := list(itertools.islice(find_problems(value), 5)):
            raise ValueError("; ".join(_format_problem(*each) for each in problems))
        return msgspec.json.decode(msgspec.json.encode(value))  # a copy, for the tool to keep

    return _with_nested_json(Validator(schema, convert))


def validator_for_arguments(tool: str, schema: Json) -> Validator:
    """Build a validator from a tool's JSON Schema, which must describe an object."""
    if not isinstance(schema, dict) or schema.get("type", "object") not in _OBJECT:
        raise SetupError(f'The JSON Schema of {tool} must be a dict with "type": "object".')
    return validator_for_schema(tool, {"type": "object", "properties": {}} | schema)


def _with_nested_json(validator: Validator) -> Validator:
    """Give a value that fails a second try, with its strings of JSON decoded."""

    def convert(value: Any) -> Any:
        try:
            return validator.convert(value)
        except ValueError:
            decoded = SchemaWalker(validator.schema).decode_strings(value)
            if decoded == value:
                raise
        return validator.convert(decoded)

    return Validator(validator.schema, convert)


def _is_plain(annotation: Any, outer: tuple[Any, ...] = ()) -> bool:
    """Tell whether msgspec can validate the type, so that pydantic is not needed."""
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


def _msgspec_validator(annotation: Any) -> Validator:
    generated = msgspec.json.schema(annotation)
    _add_descriptions(annotation, generated, generated.get("$defs", {}), set())
    schema = _simplify(generated)
    decoder = msgspec.json.Decoder(annotation, strict=False)  # "149" is 149; nothing is guessed

    def convert(value: Any) -> Any:
        try:
            return _check_finite(decoder.decode(msgspec.json.encode(value)))
        except msgspec.ValidationError as error:
            choices = f" (one of {schema['enum']})" if "enum" in schema else ""
            raise ValueError(f"{error}{choices}") from None

    return Validator(schema, convert)


def _check_finite(value: Any) -> Any:
    """Refuse NaN and infinity, since "nan" would slip past every "amount > 100"."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("Expected a finite number")
    if isinstance(value, (list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            _check_finite(item)
    elif isinstance(value, msgspec.Struct):
        _check_finite(msgspec.structs.asdict(value))
    return value


def _pydantic_validator(annotation: Any) -> Validator:
    import pydantic

    config = pydantic.ConfigDict(allow_inf_nan=False, extra="forbid", populate_by_name=True)
    holder = pydantic.create_model("Holder", __config__=config, value=(annotation, ...))
    generated = holder.model_json_schema()
    definitions = generated.get("$defs", {})
    _add_descriptions(annotation, generated["properties"]["value"], definitions, set())
    schema = _simplify(generated["properties"]["value"] | {"$defs": definitions})
    encoded = json.dumps(schema, default=str)
    has_times = any(f'"format": "{name}"' in encoded for name in TIME_FORMATS)
    # Our config does not reach into a model of the user's.
    has_own_numbers = bool(definitions) and '"number"' in encoded

    def convert(value: Any) -> Any:
        sent = msgspec.json.encode({"value": value})
        if has_own_numbers and _NOT_FINITE.search(sent):
            SchemaWalker(schema).refuse_numbers_without_end(value)
        if has_times:  # pydantic would take 30 for seconds, and 20260314 for a day in 1970
            SchemaWalker(schema).refuse_times_without_unit(value)
        try:
            return vars(holder.model_validate_json(sent))["value"]
        except pydantic.ValidationError as error:
            problems = [_format_problem(e["loc"][1:], e["msg"]) for e in error.errors()[:5]]
            raise ValueError("; ".join(problems)) from None

    return Validator(schema, convert)


def _format_problem(path: Iterable[object], message: str) -> str:
    return f"{'.'.join(map(str, path))}: {message[:300]}".removeprefix(": ")


def _simplify(schema: Json) -> Json:
    """Drop titles and write references out, as small models and some providers need."""
    definitions: Json = schema.pop("$defs", {})
    recursive: Json = {}

    def walk(node: Any, inside: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [walk(item, inside) for item in node]
        if not isinstance(node, dict):
            return node
        simple: Json = {}
        for key, value in node.items():
            if key in _NAMED_SCHEMAS:
                simple[key] = {name: walk(item, inside) for name, item in value.items()}
            elif key not in ("title", "discriminator"):
                simple[key] = value if key in _DATA else walk(value, inside)
        if "enum" in simple and all(isinstance(choice, str) for choice in simple["enum"]):
            simple["type"] = "string"
        name = simple.get("$ref", "").rpartition("/")[2]
        if name in definitions and name not in inside:
            del simple["$ref"]
            target = walk(definitions[name], (*inside, name))
            if text := join_descriptions(simple.get("description"), target.get("description")):
                simple["description"] = text
            return target | simple
        if name in definitions and name not in recursive:
            recursive[name] = {}
            recursive[name] = walk(definitions[name], (name,))
        return simple

    simplified: Json = walk(schema, ())
    return simplified | ({"$defs": recursive} if recursive else {})


def join_descriptions(*texts: str | None) -> str:
    """Join the descriptions of one value, without saying anything twice."""
    lines: list[str] = []
    for text in texts:
        if text and f"\n{text}\n" not in "\n".join(["", *lines, ""]):
            lines.append(text)
    return "\n".join(lines)


def _add_descriptions(annotation: Any, schema: Json, definitions: Json, seen: set[int]) -> None:
    """Copy the texts in `Annotated` to the schema, at any depth.

    The libraries drop a plain string, and leave a description inside `Optional` on one member of
    the union, where providers do not look for it.
    """
    members, texts = _unwrap(annotation)
    options = list(_union_options(schema, definitions))
    for option in options:
        if option is not schema and option.get("description") in texts:
            del option["description"]
    if texts:
        schema["description"] = join_descriptions(*texts, schema.get("description"))
    for option in options:
        if id(option) in seen:  # a type that contains itself
            continue
        seen.add(id(option))
        for member in _members_for(option, members):
            for inner_type, inner_schema in _children(member, option):
                if isinstance(inner_schema, dict):
                    _add_descriptions(inner_type, inner_schema, definitions, seen)


def _unwrap(annotation: Any) -> tuple[list[Any], list[str]]:
    """Find the types, and their descriptions, under `Annotated`, unions and aliases."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    notes: tuple[Any, ...] = ()
    if origin is Annotated:
        inner, notes = arguments[:1], arguments[1:]
    elif origin in (Union, UnionType, typing.Required, typing.NotRequired):
        inner = arguments
    elif hasattr(annotation, "__value__"):  # made by a `type` statement
        inner = (annotation.__value__,)
    elif isinstance(annotation, typing.NewType):
        inner = (annotation.__supertype__,)
    else:
        return [annotation], []
    members = []
    texts = [text for text in map(_text_of, notes) if text]
    for each in inner:
        more_members, more_texts = _unwrap(each)
        members += more_members
        texts += more_texts
    return members, texts


def _text_of(note: Any) -> str | None:
    """Read a string, a pydantic `Field`, a `msgspec.Meta` or a `Doc`."""
    if isinstance(note, str):
        return note
    text = getattr(note, "description", None) or getattr(note, "documentation", None)
    return text if isinstance(text, str) else None


def _union_options(schema: Json, definitions: Json) -> Iterator[Json]:
    """List the schema and the members of its unions, following references."""
    schema = definitions.get(schema.get("$ref", "").rpartition("/")[2], schema)
    yield schema
    for option in schema.get("anyOf") or schema.get("oneOf") or ():
        yield from _union_options(option, definitions)


def _members_for(option: Json, members: list[Any]) -> list[Any]:
    """Choose which types of a union an option stands for. A class's schema has its name."""
    if "properties" not in option:
        return members
    classes = [member for member in members if _field_types(get_origin(member) or member)]
    if len(classes) == 1:
        return classes
    return [kind for kind in classes if kind.__name__ == option.get("title")]


def _children(annotation: Any, schema: Json) -> Iterable[tuple[Any, Any]]:
    """Pair the types of a container's items or fields with their schemas."""
    arguments = get_args(annotation)
    if fields := _field_types(get_origin(annotation) or annotation):
        if "prefixItems" in schema:  # a named tuple
            return zip(fields.values(), schema["prefixItems"], strict=False)
        properties = schema.get("properties", {})
        return [(fields[name], properties[name]) for name in fields if name in properties]
    if "prefixItems" in schema:
        return zip(arguments, schema["prefixItems"], strict=False)
    if len(arguments) == 2 and arguments[1] is not Ellipsis:
        return [(arguments[1], schema.get("additionalProperties"))]
    return [(argument, schema.get("items")) for argument in arguments[:1]]


def _field_types(kind: Any) -> dict[str, Any]:
    """Read a class's fields, under the names that they have in JSON."""
    if not isinstance(kind, type):
        return {}
    if hasattr(kind, "model_fields"):  # a pydantic model
        return {
            field.alias or name: Annotated[(field.annotation, field, *field.metadata)]
            for name, field in kind.model_fields.items()
        }
    if issubclass(kind, msgspec.Struct):
        return {field.encode_name: field.type for field in msgspec.structs.fields(kind)}
    if dataclasses.is_dataclass(kind) or issubclass(kind, dict | tuple):
        with contextlib.suppress(NameError):  # it names a type that is local to a function
            return typing.get_type_hints(kind, include_extras=True)
    return {}


class Output:
    """The type or the JSON Schema that an agent's answer must fit."""

    def __init__(self, kind: Any) -> None:
        if isinstance(kind, dict):
            self._validator = validator_for_schema("the output", kind)
        else:
            try:
                self._validator = validator_for_type(kind)
            except Exception as error:
                raise SetupError(
                    f"output must be a type that JSON can hold, not {kind!r}."
                ) from error
        self.schema = self._validator.schema
        self._types = SchemaWalker(self.schema).types_of(self.schema)

    def parse(self, text: str) -> Any:
        """Validate an answer. Raises ValueError, with words for the model."""
        may_be_text = self._may_be_plain_text(text)
        try:
            value = parse_json(text)
        except ValueError:
            if not may_be_text:
                raise ValueError("it is not JSON alone") from None
            return self._convert(text.strip())
        try:
            return self._convert(value)
        except ValueError:
            if not may_be_text or isinstance(value, str):
                raise
        return self._convert(text.strip())  # such as 42, where a string is wanted

    def _may_be_plain_text(self, text: str) -> bool:
        """Tell whether the answer may be a string without its quotes, as for `Ticket | str`."""
        if "string" not in self._types or self._types == ANY_TYPE:
            return False
        # A failed attempt at the object or the list is to be corrected, not passed on as words.
        opening = _OPENING.match(text)
        return not opening or ("object" if opening[1] == "{" else "array") not in self._types

    def _convert(self, value: Any) -> Any:
        try:
            return self._validator.convert(value)
        except Exception as error:  # a user's validator may raise anything
            raise ValueError(str(error)) from None
