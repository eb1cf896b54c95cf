"""Checking values against a JSON Schema that was written by hand or came from a server."""

import functools
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any

import jsonschema
import pydantic_core
import referencing
import referencing.exceptions
from referencing.jsonschema import DRAFT202012, specification_with

from plainloop.messages import Json

Problem = tuple[list[object], str]  # where in the value, and what is wrong there

_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_TYPES |= {"list": "array", "dict": "object"}
_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}


def modernize(schema: Any, *, names_draft: bool) -> Any:
    """Respell what is no longer valid, but has one meaning and is still written by generators."""
    if isinstance(schema, list):
        return [modernize(part, names_draft=names_draft) for part in schema]
    if not isinstance(schema, dict):
        return schema
    # Go writes an empty list or map as null.
    new = {k: v for k, v in schema.items() if v is not None or k in ("const", "default")}
    _lift_required(new)
    _respell_type(new)
    if not names_draft:
        _respell_old_draft(new)
    for keyword, inner in new.items():
        if keyword in _HOLD_SCHEMAS:
            new[keyword] = modernize(inner, names_draft=names_draft)
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(inner, dict):
            parts = modernize([*inner.values()], names_draft=names_draft)
            new[keyword] = dict(zip(inner, parts, strict=True))
    return new


def _lift_required(schema: Json) -> None:
    """Move each property's `"required": true` into its object's list."""
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    if isinstance(names := schema.get("required"), list):  # a name may stand there only once
        schema["required"] = [name for at, name in enumerate(names) if name not in names[:at]]
    listed, properties = schema.get("required", []), schema.get("properties")
    if isinstance(listed, list) and isinstance(properties, dict):
        for name, field in properties.items():
            if isinstance(field, dict) and field.get("required") is True and name not in listed:
                listed = schema["required"] = [*listed, name]


def _respell_type(schema: Json) -> None:
    """Read Python's names for types, and Google's capitals."""
    if isinstance(name := schema.get("type"), str):
        schema["type"] = _TYPES.get(name.lower(), name.lower())
        if schema["type"] == "any":
            del schema["type"]


def _respell_old_draft(schema: Json) -> None:
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema.pop("additionalItems")
    for exclusive, bound in _BOUNDS.items():
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)


def compile_schema(schema: Json) -> Callable[[Any], Iterator[Problem]]:
    """Make a function that lists a value's problems, or raise ValueError for a bad schema."""
    draft: Any = jsonschema.validators.validator_for(
        schema, default=jsonschema.Draft202012Validator
    )
    try:
        draft.check_schema(schema, format_checker=None)
        specification = specification_with(schema.get("$schema", ""), default=DRAFT202012)
        root = specification.create_resource(schema)
        _check_parts(root, referencing.Registry().resolver_with_root(root))
    except jsonschema.SchemaError as error:
        raise ValueError(error.message) from None
    except referencing.exceptions.Unresolvable as error:
        raise ValueError(f"a $ref must point inside the schema, unlike {error.ref!r}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    # An empty registry, so that nothing is ever fetched.
    validator = _exact(draft)(schema, registry=referencing.Registry())

    def problems(value: Any) -> Iterator[Problem]:
        return ((list(each.path), each.message) for each in validator.iter_errors(value))

    return problems


def _check_parts(resource: referencing.Resource[Any], resolver: Any) -> None:
    """Follow each reference and compile each pattern now, and not in the middle of a run."""
    if isinstance(resource.contents, dict):
        if isinstance(reference := resource.contents.get("$ref"), str):
            resolver.lookup(reference)
        if isinstance(pattern := resource.contents.get("pattern"), str):
            _matcher(pattern)
    for part in resource.subresources():
        _check_parts(part, resolver.in_subresource(part))


@functools.cache
def _exact(draft: Any) -> Any:
    keywords = {"pattern": _check_pattern, "multipleOf": _check_multiple}
    return jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]


def _check_pattern(_: Any, pattern: str, value: Any, __: Json) -> Iterator[Exception]:
    if isinstance(value, str) and not _matcher(pattern)(value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _check_multiple(validator: Any, step: float, value: Any, _: Json) -> Iterator[Exception]:
    """Compare as decimals, since in binary 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and _as_written(value) % _as_written(step):
        yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step}")


def _as_written(number: float) -> Fraction:
    return Fraction(Decimal(str(number)))


@functools.lru_cache(1024)
def _matcher(pattern: str) -> Callable[[str], object]:
    """Prefer pydantic's engine, which knows \\p{L} and never backtracks. It has no look-ahead."""
    try:
        text = pydantic_core.core_schema.str_schema(pattern=pattern)
        return pydantic_core.SchemaValidator(text).isinstance_python
    except pydantic_core.SchemaError:
        try:
            return re.compile(pattern).search
        except re.error as error:
            raise ValueError(f"the pattern {pattern!r} cannot be read ({error})") from None
