"""Grammars that hold a model to valid calls or a valid answer, in llguidance's Lark dialect."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from plainloop.messages import Json, ToolSpec
from plainloop.models.formats.markup import CALL, END_CALL

MAX_CALLS = 12  # greedy decoding can go round in circles

# Forcing picks its own split into tokens, and the split of "}} is how SmolLM2 ends its list.
_HEADER = '%llguidance {"no_forcing": true}'


class CallFormat(NamedTuple):
    """The text around a model's calls."""

    start: str
    separator: str
    end: str


ONE_LIST = CallFormat(f"{CALL}[", ", ", f"]{END_CALL}")
ONE_TAG_EACH = CallFormat(f"{CALL}\n", f"\n{END_CALL}\n{CALL}\n", f"\n{END_CALL}")


def calls(tools: Sequence[ToolSpec], call_format: CallFormat, *, parallel: bool) -> str:
    """Write the grammar of one or more valid calls, spaced as in the prompt."""
    start, separator, end = map(_literal, call_format)
    more = f"({separator} call){{0,{MAX_CALLS - 1}}}" if parallel else ""
    rules = [
        f"start: {start} call {more} {end}",
        "call: " + " | ".join(f"call_{index}" for index in range(len(tools))),
    ]
    for index, tool in enumerate(tools):
        opening = _literal(f'{{"name": "{tool.name}", "arguments": ')
        rules.append(f'call_{index}: {opening} arguments_{index} "}}"')
        rules += _argument_rules(f"arguments_{index}", tool.schema)
    return "\n".join([_HEADER, *rules])


def answer(schema: Json | None) -> str:
    """Write the grammar of JSON in the schema, or of any text that does not open like a call."""
    if schema:
        return f"{_HEADER}\nstart: {_json(schema)}"
    # In GBNF, since llguidance knows one end token, and it may not be the one that the model uses.
    return r"root ::= [^<\[{ \t\n] .*"


def _argument_rules(rule: str, schema: Json) -> list[str]:
    """Let optional arguments come anywhere: in a fixed order, one that was passed over is lost."""
    if not schema.get("properties") or schema.get("additionalProperties"):
        closed = {"additionalProperties": False} if "properties" in schema else {}
        return [f"{rule}: {_json({'type': 'object'} | closed | schema)}"]
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    rules: list[str] = []
    required: list[str] = []
    optional: list[str] = []
    for index, (name, value) in enumerate(schema["properties"].items()):
        argument = f"{rule}_{index}"
        key = _literal(f"{_literal(name)}: ")
        value_schema = definitions | (value if isinstance(value, dict) else {})
        rules.append(f"{argument}: {key} {argument}_value")
        rules.append(f"{argument}_value: {_json(value_schema)}")
        group = required if name in schema.get("required", ()) else optional
        group.append(argument)

    any_optional = f"({' | '.join(optional)})"
    times = f"{{0,{len(optional)}}}"
    before = f'({any_optional} ", "){times}' if optional else ""
    after = f'(", " {any_optional}){times}' if optional else ""
    if required:
        body = before + ' ", " '.join(f" {argument} {after}" for argument in required)
    else:
        body = f"({any_optional} {after})?"
    return [f'{rule}: "{{" {body} "}}"', *rules]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: Json) -> str:
    # With free spacing a small model can write blanks for ever. "lenient" skips the keywords
    # that cannot be enforced here; validation checks them afterwards.
    style = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return "%json " + json.dumps(schema | {"x-guidance": style | {"lenient": True}})
