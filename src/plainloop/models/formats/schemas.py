"""Fitting JSON Schemas and names to what a provider accepts.

Only the model sees a fitted schema. Arguments and answers are validated against the original.
"""

import functools
import hashlib
import json
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from plainloop.messages import Call, Json, ToolSpec, parsed
from plainloop.models.formats.endpoint import Provider

_UNIONS = ("anyOf", "oneOf", "allOf")
_NOT_AT_ROOT = (*_UNIONS, "not", "enum", "const", "if", "then", "else", "$ref")
_HOLD_NAMED_SCHEMAS = ("properties", "$defs", "definitions", "patternProperties")
_HOLD_ONE_SCHEMA = ("items", "additionalProperties")
_DATA = ("default", "enum", "const", "examples")
_ANNOTATIONS = ("description", "title", "default", "examples", "$defs", "definitions")
_ANY_SCALAR = [{"type": "string"}, {"type": "number"}, {"type": "boolean"}]
_ANY_VALUE = [
    *_ANY_SCALAR,
    {"type": "object"},
    {"type": "array", "items": {"anyOf": [*_ANY_SCALAR, {"type": "object"}]}},
]
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_TYPE_BY_KEYWORD = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
_BARE_KEYWORDS = {"object": ("properties", "required"), "array": ("items",), "string": ("enum",)}
_TELLS_NOTHING = ("title", "$defs", "$schema", "$id", "$comment", "additionalProperties")
_MAX_WRITTEN_OUT = 500  # references in one tool, which can multiply without bound
_DEFINITION = re.compile(r"#/\$defs/[\w.-]+", re.ASCII)
# Look-around, back-references, Unicode classes and named groups, which regex engines differ on.
_ODD_PATTERN = re.compile(r"\(\?(?!:)|\\[1-9pP]")
_PLAIN_KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,63}")


class FittedTools:
    """Tools as one provider accepts them, and the names that had to change for that."""

    def __init__(self, tools: tuple[ToolSpec, ...], provider: Provider) -> None:
        self.originals = tools
        self._provider = provider
        self._tool_aliases: dict[str, str] = {}
        self._key_aliases: dict[str, str] = {}
        self.specs = [self._fit(tool) for tool in tools]
        self.has_aliases = bool(self._tool_aliases or self._key_aliases)

    def with_aliases(self, call: Call) -> Call:
        """Return an earlier call under the names that the provider knows."""
        return _renamed(call, self._tool_aliases, self._key_aliases)

    def without_aliases(self, call: Call) -> Call:
        """Return a reply's call under the tool's own names."""
        tools = {alias: name for name, alias in self._tool_aliases.items()}
        keys = {alias: name for name, alias in self._key_aliases.items()}
        return _renamed(parsed(call), tools, keys)

    def _fit(self, tool: ToolSpec) -> ToolSpec:
        schema = _gather_definitions(tool.schema)
        schema = _flatten(schema, schema)
        if self._provider.simple_schemas:
            schema = _simplify_all(schema)
        else:
            schema = _transform(schema, _complete)
        if self._provider.bare_schemas:
            schema = _bare(schema)
        if self._provider.plain_keys:
            schema = _transform(schema, self._alias_keys)
        if self._provider.plain_names and not tool.name[:1].isalpha():
            self._tool_aliases[tool.name] = _alias("tool", tool.name)
        return tool.replace(name=self._tool_aliases.get(tool.name, tool.name), schema=schema)

    def _alias_keys(self, schema: Json) -> Json:
        if all(map(_PLAIN_KEY.fullmatch, schema.get("properties", ()))):
            return schema
        properties = {}
        for key, field in schema["properties"].items():
            if _PLAIN_KEY.fullmatch(key):
                properties[key] = field
            else:
                self._key_aliases[key] = _alias("arg", key)
                description = f"{key}: {field.get('description', '')}".removesuffix(": ")
                properties[self._key_aliases[key]] = field | {"description": description}
        required = [self._key_aliases.get(key, key) for key in schema.get("required", ())]
        return schema | {"properties": properties, "required": required}


def _alias(prefix: str, name: str) -> str:
    """Make a plain name that is the same in every process, and differs for every name."""
    readable = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:48]
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]
    return "_".join(filter(None, [prefix, readable, digest]))


def _renamed(call: Call, tools: dict[str, str], keys: dict[str, str]) -> Call:
    def rename_keys(value: Any) -> Any:
        if isinstance(value, dict):
            return {keys.get(key, key): rename_keys(item) for key, item in value.items()}
        return [rename_keys(item) for item in value] if isinstance(value, list) else value

    return call.replace(name=tools.get(call.name, call.name), arguments=rename_keys(call.arguments))


def _transform(schema: Any, change: Callable[[Json], Json]) -> Json:
    """Apply a change to a schema, and then to each schema inside it. The original stays whole."""
    changed = dict(change(_as_schema(schema)))
    for keyword, inner in changed.items():
        if keyword in _HOLD_NAMED_SCHEMAS and isinstance(inner, dict):
            changed[keyword] = {name: _transform(item, change) for name, item in inner.items()}
        elif keyword in (*_UNIONS, "prefixItems") and isinstance(inner, list):
            changed[keyword] = [_transform(item, change) for item in inner]
        elif keyword in _HOLD_ONE_SCHEMA and isinstance(inner, dict):
            changed[keyword] = _transform(inner, change)
    return changed


def _gather_definitions(root: Json) -> Json:
    """Make every reference point into `$defs`, which alone stays in place and is read by all."""
    definitions: Json = {}
    names: dict[str, str] = {}
    waiting: list[str] = []

    def redirect(node: Any, *, holds_names: bool = False) -> Any:
        if isinstance(node, list):
            return [redirect(item) for item in node]
        if not isinstance(node, dict):
            return node
        if holds_names:
            return {name: redirect(item) for name, item in node.items()}
        new = {
            key: inner if key in _DATA else redirect(inner, holds_names=key in _HOLD_NAMED_SCHEMAS)
            for key, inner in node.items()
            if key not in ("$defs", "definitions")
        }
        if isinstance(reference := node.get("$ref"), str):
            if reference not in names:
                is_in_place = _DEFINITION.fullmatch(reference)
                name = reference.rpartition("/")[2] if is_in_place else _alias("def", reference)
                names[reference] = name
                waiting.append(reference)
            new["$ref"] = f"#/$defs/{names[reference]}"
        return new

    gathered: Json = redirect(root)
    for reference in waiting:  # which grows meanwhile
        definitions[names[reference]] = redirect(_look_up(reference, root))
    return gathered | {"$defs": definitions} if definitions else gathered


def _flatten(schema: Any, root: Json, followed: tuple[str, ...] = ()) -> Json:
    """Merge a union of objects into one object, which is all that may stand at a tool's root."""
    if not isinstance(schema, dict):
        schema = {}
    flat = {key: value for key, value in schema.items() if key not in _NOT_AT_ROOT}
    flat |= {"type": "object", "properties": dict(schema.get("properties") or {})}

    parts = [_flatten(part, root, followed) for part in schema.get("allOf", ())]
    if (reference := schema.get("$ref")) and reference not in followed:
        parts.append(_flatten(_look_up(reference, root), root, (*followed, reference)))
    for part in parts:
        for name, field in part["properties"].items():
            flat["properties"][name] = _as_schema(field) | _as_schema(flat["properties"].get(name))
        _require(flat, _required(part))
        _describe(flat, part.get("description"))

    for keyword in ("anyOf", "oneOf"):
        if choices := [_flatten(choice, root, followed) for choice in schema.get(keyword, ())]:
            _merge_choices(flat, choices)
    return flat


def _merge_choices(flat: Json, choices: list[Json]) -> None:
    """Offer the fields of every choice, require those that all need, and describe the rest."""
    variants: dict[str, list[Json]] = {}
    for choice in choices:
        for name, field in choice["properties"].items():
            variants.setdefault(name, []).append(_as_schema(field))
        _describe(flat, choice.get("description"))
    for name, fields in variants.items():
        flat["properties"].setdefault(name, _any_of(fields))

    needs = [_required(choice) for choice in choices]
    shared = [name for name in needs[0] if all(name in need for need in needs)]
    _require(flat, shared)
    if all(len(need) > len(shared) for need in needs):
        groups = " or ".join(f"({', '.join(need)})" for need in needs)
        _describe(flat, f"Give {groups}.")


def _look_up(reference: str, root: Json) -> Any:
    found: Any = root if reference == "#" or "#/" in reference else {}  # an anchor is not followed
    for step in reference.split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        found = _as_schema(found).get(unquote(step).replace("~1", "/").replace("~0", "~"))
    return found


def _as_schema(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _required(schema: Json) -> list[str]:
    required = schema.get("required")
    return required if isinstance(required, list) else []


def _require(schema: Json, names: list[str]) -> None:
    if names:
        schema["required"] = list(dict.fromkeys([*_required(schema), *names]))


def _describe(schema: Json, sentence: str | None) -> None:
    if sentence:
        schema["description"] = f"{schema.get('description', '')} {sentence}".strip()


def _any_of(schemas: list[Any]) -> Json:
    distinct = list({repr(schema): _as_schema(schema) for schema in schemas}.values())
    if len(distinct) > 1:
        return {"anyOf": distinct}
    return distinct[0] if distinct else {}


def _types(schema: Json) -> list[str]:
    """Return the types that a schema states, or else those that its keywords imply."""
    if stated := schema.get("type"):
        return stated if isinstance(stated, list) else [stated]
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        return list(dict.fromkeys(_TYPE_NAMES.get(type(value), "string") for value in values))
    return [kind for kind, keywords in _TYPE_BY_KEYWORD.items() if keywords & schema.keys()][:1]


def _complete(schema: Json) -> Json:
    """Mend what any provider may refuse: no type, an array without `items`, an odd pattern."""
    schema = dict(schema)
    if not isinstance(schema.get("required", []), list):
        del schema["required"]
    for bound in ("exclusiveMinimum", "exclusiveMaximum"):
        if isinstance(schema.get(bound), bool):  # as in draft 4. Validation still holds to it
            del schema[bound]
    types = _types(schema)
    if types and schema.keys().isdisjoint((*_UNIONS, "$ref", "type")):
        schema["type"] = types[0] if len(types) == 1 else types
    if _ODD_PATTERN.search(str(schema.get("pattern", ""))):
        _describe(schema, f"(pattern: {schema.pop('pattern')})")
    items = schema.get("items")
    if "array" in types and not isinstance(items, dict):
        positions = items if isinstance(items, list) else schema.get("prefixItems", [])
        schema["items"] = _any_of(positions)
    return schema


def _simplify_all(schema: Json) -> Json:
    try:
        return _transform(schema, functools.partial(_simplify, root=schema))
    except RecursionError:  # a type extends one that holds it, so references cannot be merged
        return _transform(schema, functools.partial(_simplify, root={}))


def _simplify(schema: Json, root: Json) -> Json:
    """Give a schema exactly one of a type, a reference and a list of choices, as Kimi needs."""
    schema = _complete(schema)
    notes = {key: schema[key] for key in _ANNOTATIONS if key in schema}
    rules = {key: value for key, value in schema.items() if key not in notes}
    if "$ref" in rules:
        reference = {"$ref": rules["$ref"]}
        return notes | {"anyOf": [reference]} if notes else reference
    if parts := [_as_schema(part) for part in rules.pop("allOf", ())]:
        is_mixture = len(parts) > 1 or "properties" in rules
        targets = [_look_up(p["$ref"], root) if is_mixture and "$ref" in p else p for p in parts]
        if any(_as_schema(part).get("properties") for part in [rules, *targets]):
            return _simplify(_flatten(schema, root), root)
        for part in parts:
            rules = part | rules
        return _simplify(rules | notes, root)

    if choices := rules.pop("anyOf", None) or rules.pop("oneOf", None):
        if "properties" in rules:
            return _simplify(_flatten(schema, root), root)
        possible = [choice for choice in choices if choice != {"not": {}}] or choices  # from Zod
        return notes | {"anyOf": [rules | _as_schema(choice) for choice in possible]}
    types = _types(rules)
    if len(types) != 1:
        choices = [_narrowed(rules, kind) for kind in types]
        return notes | {"anyOf": choices or _ANY_VALUE}

    simple = schema | {"type": types[0]}
    simple.pop("$schema", None)
    simple.pop("prefixItems", None)
    if "const" in simple:
        simple["enum"] = [simple.pop("const")]
    if "required" in simple:
        simple["required"] = [
            key for key in simple["required"] if key in simple.get("properties", ())
        ]
    return simple


def _narrowed(rules: Json, kind: str) -> Json:
    """Return the rules that apply to one of a schema's types."""
    family = "number" if kind == "integer" else kind
    foreign = {key for other, keys in _TYPE_BY_KEYWORD.items() if other != family for key in keys}
    narrowed = {key: value for key, value in rules.items() if key not in foreign} | {"type": kind}
    if "enum" in narrowed:
        kinds = ("integer", "number") if kind == "number" else (kind,)
        values = [value for value in narrowed.pop("enum") if _TYPE_NAMES.get(type(value)) in kinds]
        if values and kind != "null":
            narrowed["enum"] = values
    return narrowed


def _bare(root: Json) -> Json:
    """Keep of a simplified schema only its shape and its words, and put other rules into words."""
    written_out = 0

    def strip(schema: Json, inside: tuple[str, ...]) -> Json:
        nonlocal written_out
        choices = [choice for choice in schema.get("anyOf", ()) if choice.get("type") != "null"]
        rules = {key: value for key, value in schema.items() if key not in ("anyOf", "$ref")}
        bare: Json
        if reference := schema.get("$ref"):
            target = _look_up(reference, root)
            written_out += 1
            if reference in inside or written_out > _MAX_WRITTEN_OUT:
                return {"type": target.get("type", "object")}
            bare = strip(target, (*inside, reference))
        elif choices:
            stripped = [strip(choice, inside) for choice in choices]
            bare = stripped[0] if len(stripped) == 1 else {"anyOf": stripped}
        else:
            bare = {"type": rules.pop("type", "null")}
            for key in _BARE_KEYWORDS.get(bare["type"], ()):
                if key in rules:
                    bare[key] = rules.pop(key)
            if "items" in bare:
                bare["items"] = strip(bare["items"], inside)
            if fields := bare.get("properties"):
                bare["properties"] = {name: strip(field, inside) for name, field in fields.items()}
        _describe(bare, rules.pop("description", None))
        for key, value in rules.items():
            if key not in _TELLS_NOTHING or (key == "additionalProperties" and _as_schema(value)):
                _describe(bare, f"({key}: {json.dumps(value, ensure_ascii=False)})")
        return bare

    return strip(root, ())


def loose(schema: Json) -> Json:
    """Return an answer's schema as a provider takes it without enforcing it."""
    return _transform(schema, _complete)


def strict(schema: Json) -> Json | None:
    """Return an answer's schema in the subset that OpenAI and Anthropic enforce, if it has one."""
    try:
        return _closed(schema)
    except (LookupError, TypeError):
        return None


def _closed(schema: Any) -> Json:
    if {"$ref", "allOf", "prefixItems", "patternProperties"} & {*schema}:
        raise LookupError
    closed = {key: schema[key] for key in ("type", "description", "enum", "const") if key in schema}
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return closed | {"anyOf": [_closed(choice) for choice in choices]}
    if "array" in schema["type"]:
        closed["items"] = _closed(schema["items"])
    if "object" in schema["type"]:
        fields: Json = schema["properties"]
        # Every field becomes required, so an optional one must have a way to say "nothing".
        optional = (fields[name] for name in fields.keys() - schema.get("required", ()))
        forced = any("default" not in field and field["type"] != "array" for field in optional)
        if forced or not fields or schema.get("additionalProperties"):
            raise LookupError
        closed["properties"] = {name: _closed(field) for name, field in fields.items()}
        closed |= {"required": [*fields], "additionalProperties": False}
    return closed
