"""Reading the name and arguments of calls that are written as text, in each family's markup."""

import json
import re
from collections.abc import Iterator, Sequence

from plainloop._util.json_repair import ANY_TYPE, SchemaWalker, parse_json
from plainloop.messages import LEAKED, Call, Json, ToolSpec
from plainloop.models.formats.markup import CALL, END_CALL

# The head of a call whose name stands in the markup. Its arguments follow.
_HEAD = re.compile(
    r"""<function=(?P<a>[\w.-]+)>
    | <(?:｜DSML｜)?invoke\ name="(?P<b>[\w.-]+)">
    | <tool_call>\s*(?P<c>[\w.-]+)\s*(?=<arg_key>|</tool_call>)
    | \[TOOL_CALLS\](?P<d>[\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?
    | <｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?(?P<e>[\w.-]+)(?:<｜tool▁sep｜>|\s*```json)
    | <\|tool_call_begin\|>\s*(?:functions\.)?(?P<f>[\w.-]+):\d+\s*<\|tool_call_argument_begin\|>
    | to=functions\.(?P<g>[\w.-]+)[^{]{0,60}?<\|message\|>""",
    re.VERBOSE,
)
_ARGUMENT = re.compile(
    r"""\s*(?:
      <parameter=([^<>]+)>\n?(.*?)\n?</parameter>
    | <(?:｜DSML｜)?parameter\ name="([^"<>]+)"[^<>]*>(.*?)</(?:｜DSML｜)?parameter>
    | <arg_key>([^<>]+)</arg_key>\s*<arg_value>(.*?)</arg_value>
    )""",
    re.VERBOSE | re.DOTALL,
)
_END_OF_ARGUMENTS = re.compile(r"\s*</(?:function|(?:｜DSML｜)?invoke|tool_call)>")
_JSON_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"']{1,128})["']""")
_WORD = re.compile(r"[A-Za-z0-9_-]+")


def tool_named(text: str, tools: Sequence[ToolSpec]) -> str:
    """Return the first tool that the start of a text names, or nothing."""
    names = {tool.name for tool in tools}
    return next((word for word in _WORD.findall(text[:300]) if word in names), "")


def read_calls(text: str, tools: Sequence[ToolSpec]) -> list[Call]:
    """Read the calls in a text that opens with markup."""
    has_json_block = re.match(rf"{CALL}\s*(?:[\[{{]|```)", text)
    if not has_json_block and (calls := list(_calls_with_heads(text, tools))):
        return calls
    if text.startswith(CALL):
        blocks = [block.partition(END_CALL)[0] for block in text.split(CALL)[1:]]
        return [call for block in blocks for call in _json_calls(block, tools)]
    wrapped = re.fullmatch(
        r"(?:<[^<>]+>|\[[A-Z_]+\])\s*+([\[{].*[\]}])\s*(?:<[^<>]+>\s*)*", text, re.S
    )
    return _json_calls(wrapped[1] if wrapped else text, tools)


def _json_calls(block: str, tools: Sequence[ToolSpec]) -> list[Call]:
    try:
        parsed = parse_json(block)
        return [_json_call(item) for item in (parsed if isinstance(parsed, list) else [parsed])]
    except (ValueError, KeyError, TypeError):
        if name := _JSON_NAME.search(block):
            return [Call(name[1], unparsed=CALL + block)]  # the prefix keeps it from being parsed
        return [Call(tool_named(block, tools) or "unnamed", unparsed=LEAKED)]


def _json_call(item: Json) -> Call:
    name = str(item["name"])
    if "arguments" not in item and "parameters" not in item and item.keys() - {"name", "id"}:
        return Call(name, unparsed=LEAKED)  # its arguments are somewhere else
    arguments = item.get("arguments", item.get("parameters", ""))
    return Call(name, unparsed=arguments if isinstance(arguments, str) else json.dumps(arguments))


def _calls_with_heads(text: str, tools: Sequence[ToolSpec]) -> Iterator[Call]:
    schemas = {tool.name: tool.schema for tool in tools}
    position = 0
    while head := _HEAD.search(text, position):
        name = next(filter(None, head.groups()))
        try:
            arguments, position = _read_arguments(text, head.end(), schemas.get(name, {}))
        except (ValueError, RecursionError):
            yield Call(name, unparsed=LEAKED)
            return
        yield Call(name, unparsed=arguments)


def _read_arguments(text: str, position: int, schema: Json) -> tuple[str, int]:
    """Read arguments, in JSON or in tags. Return them as JSON, with the place where they end."""
    if brace := re.compile(r"\s*(?=\{)").match(text, position):
        _, end = json.JSONDecoder(strict=False).raw_decode(text, brace.end())
        return text[brace.end() : end], end
    arguments: Json = {}
    while argument := _ARGUMENT.match(text, position):
        key, value = (group for group in argument.groups() if group is not None)
        if key in arguments or "<parameter" in value or "<arg_key>" in value:
            raise ValueError("an argument is repeated, or is not closed")
        arguments[key] = _typed(value, key, schema)
        position = argument.end()
    closer = _END_OF_ARGUMENTS.match(text, position)
    if not closer:
        raise ValueError("the call is not closed")
    return json.dumps(arguments), closer.end()


def _typed(value: str, key: str, schema: Json) -> object:
    """Read a value that has no quotes: as text if the parameter takes text, and else as JSON."""
    field = schema.get("properties", {}).get(key)
    types = SchemaWalker(schema).types_of(field)
    is_choice = isinstance(field, dict) and value in field.get("enum", ())
    is_null = "null" in types and value in ("null", "None")
    if is_choice or ("string" in types and types != ANY_TYPE and not is_null):
        return value
    try:
        return parse_json(value)
    except ValueError:
        return value
