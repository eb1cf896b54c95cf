"""Tools as a script's author reads them: Python names, and signatures with types."""

import json
import keyword
import re
import textwrap
import typing
import unicodedata
from typing import Any

import pydantic

from plainloop.messages import Json
from plainloop.tools.signature import innermost
from plainloop.tools.tool import Tool

MAX_DEPTH = 4  # of the types that are spelled out

_SIMPLE_TYPES = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "null": "None",
}
_CONSTRAINTS = ("format", "pattern", "minimum", "maximum")


def python_names(tools: list[Tool]) -> dict[str, Tool]:
    """Give each tool a name that Python allows. One that has such a name keeps it."""
    named = {tool.name: tool for tool in tools if _as_identifier(tool.name) == tool.name}
    for tool in tools:
        name = _as_identifier(tool.name)
        while named.setdefault(name, tool) is not tool:
            name += "_"
    return named


def _as_identifier(name: str) -> str:
    letters = unicodedata.normalize("NFKC", name)
    name = "".join(c if re.match(r"\w", c) and f"_{c}".isidentifier() else "_" for c in letters)
    if keyword.iskeyword(name):
        return f"{name}_"
    return name if name.isidentifier() else f"_{name}"


def signature(name: str, tool: Tool) -> str:
    """Write a tool's signature and descriptions. Shown a `def`, a small model copies it."""
    schema = tool.schema
    parameters, odd, notes = [], [], []
    for key, field in schema.get("properties", {}).items():
        spelled = _spell(field, schema)
        if note := _note(field):
            notes.append(f"{key}: {note}")
        is_required = key in schema.get("required", ())
        if _as_identifier(key) != key:
            odd.append(f"{_literal(key)}: {spelled}{'' if is_required else ' (optional)'}")
        elif is_required:
            parameters.append(f"{key}: {spelled}")
        else:
            has_default = isinstance(field, dict) and "default" in field
            default = _literal(field["default"]) if has_default else "..."
            parameters.append(f"{key}: {spelled} = {default}")
    if odd:
        notes.append(f"Pass these as **{{...}}: {', '.join(odd)}")
    if odd or schema.get("additionalProperties"):
        parameters.append("**more")
    about = textwrap.indent("\n".join(filter(None, [tool.description, *notes])), "    ")
    return f"await {name}({', '.join(parameters)}) -> {_return_type(tool)}\n{about}".strip()


def _return_type(tool: Tool) -> str:
    """Spell what the script gets: the JSON form of the function's return type."""
    if tool.digest or tool.effect == "managed":
        return "Any"
    try:
        kind = typing.get_type_hints(innermost(tool.fn))["return"]
        schema = pydantic.TypeAdapter(kind).json_schema(mode="serialization")
    except Exception:  # it has none, or one with no JSON form, such as Wait
        return "Any"
    return _spell(schema, schema)


def _spell(schema: Any, root: Json, depth: int = 0) -> str:
    if not isinstance(schema, dict) or depth > MAX_DEPTH:
        return "Any"
    if isinstance(reference := schema.get("$ref"), str):
        others = root.get("definitions", {}) | root.get("$defs", {})
        target = others.pop(reference.rpartition("/")[2], None)  # it may refer to itself
        return _spell(target, {"$defs": others}, depth)
    if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
        return f"Literal[{', '.join(map(_literal, choices))}]"
    kind = schema.get("type")
    options = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf", [])[:1]
    if isinstance(kind, list):
        options = [schema | {"type": each} for each in kind]
    if options and "properties" not in schema:
        return " | ".join(dict.fromkeys(_spell(each, root, depth) for each in options))
    if kind == "array":
        return f"list[{_spell(schema.get('items'), root, depth + 1)}]"
    if schema.get("properties"):
        return _spell_fields(schema, root, depth)
    if kind == "object":
        return f"dict[str, {_spell(schema.get('additionalProperties'), root, depth + 1)}]"
    return _SIMPLE_TYPES.get(str(kind), "Any")


def _spell_fields(schema: Json, root: Json, depth: int) -> str:
    """Spell an object as a dict, which is how a script must give and read it."""
    fields = []
    for key, field in schema["properties"].items():
        spelled = _spell(field, root, depth + 1)
        if key not in schema.get("required", ()):
            spelled = f"NotRequired[{spelled}]"
        if note := _note(field):
            spelled = f"Annotated[{spelled}, {_literal(note)}]"
        fields.append(f"{_literal(key)}: {spelled}")
    return f"{{{', '.join(fields)}}}"


def _note(field: Any) -> str:
    if not isinstance(field, dict):
        return ""
    constraints = [f"({key} {field[key]})" for key in _CONSTRAINTS if key in field]
    return " ".join([str(field.get("description", "")), *constraints]).strip()


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
