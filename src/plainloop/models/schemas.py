"""JSON Schemas within what providers accept. Values are still checked against the original."""

from typing import Any

from plainloop.messages import Json

_KEPT = ("type", "description", "enum", "const")


def strict(schema: Json) -> Json | None:
    """In the subset that OpenAI and Anthropic can both enforce, or None if it has no such form."""
    try:
        return _closed(schema)
    except (LookupError, TypeError):
        return None


def _closed(schema: Any) -> Json:
    if {"$ref", "allOf", "prefixItems", "patternProperties"} & {*schema}:
        raise LookupError
    closed = {key: schema[key] for key in _KEPT if key in schema}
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


def simple(schema: Any) -> Any:
    """For Gemini and Kimi: no list of types, no type beside anyOf, and nothing beside $ref."""
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return {"$ref": schema["$ref"]}
    schema = dict(schema)
    if isinstance(schema.get("type"), list):
        schema.setdefault("anyOf", [{"type": kind} for kind in schema.pop("type")])
    elif "anyOf" in schema and schema.get("type", "object") != "object":
        kind = {"type": schema.pop("type")}
        schema["anyOf"] = [kind | choice for choice in schema["anyOf"]]
    for key in schema.keys() & {"properties", "$defs"}:
        schema[key] = {name: simple(field) for name, field in schema[key].items()}
    for key in schema.keys() & {"anyOf", "oneOf", "allOf"}:
        schema[key] = [simple(choice) for choice in schema[key]]
    return schema | {key: simple(schema[key]) for key in schema.keys() & {"items"}}
