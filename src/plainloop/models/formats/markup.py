"""Markup that models write into their text: thoughts, and calls that a server did not parse.

Neither is the answer. A call that opens the text is read, and runs if it is whole. One that
follows other words could be a quotation, so it never runs: the model is asked to make it properly.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence

from plainloop._util.json_repair import ANY_TYPE, SchemaWalker, is_json, parse_json
from plainloop.messages import LEAKED, Call, Json, Reply, ToolSpec
from plainloop.protocols import OnText

CALL, END_CALL = "<tool_call>", "</tool_call>"

# How each family of models opens a call.
_OPENERS = (
    CALL,  # Hermes, Qwen, GLM, SmolLM
    "<tool_calls>",  # Hunyuan
    "<function=",  # Qwen Coder, Llama
    "<parameter=",  # what is left of that, once a server has taken the head
    "<function_call",  # Claude, Granite
    "<invoke name=",
    "<function name=",
    "<use_mcp_tool>",
    "<tool_use>",
    "<minimax:tool_call>",
    "<seed:tool_call>",
    "<longcat_tool_call>",
    "<xai:function_call",  # Grok
    "<|FunctionCallBegin|>",  # Doubao
    "✿FUNCTION✿",  # Qwen Agent
    "<|tools_prefix|>",  # Apertus
    "<｜tool_call",  # Step
    "<TOOLCALL>",  # Nemotron
    "<|python_tag|>",  # Llama
    "<|python_start|>",
    "<|tool_call",  # Kimi, Gemma, Granite, Phi, LFM
    "<|open|>tool",  # Kimi K3
    "<|open|>call",
    "<|action_start|>",  # InternLM
    "<|START_ACTION|>",  # Command
    "<|channel|>commentary to=",  # gpt-oss
    "<|channel|>analysis to=",
    "to=functions.",
    "<start_function_call>",  # Gemma
    "```tool_code",
    "```tool_call",
    "<｜tool▁call",  # DeepSeek
    "<|tool▁call",
    "<｜DSML｜",
    "<｜｜DSML｜",
    "<|DSML|",
    "[TOOL_CALLS]",  # Mistral
    "[TOOL_CALL]",
    "[TOOL_REQUEST]",  # LM Studio
    "functools[",  # Phi
    "[Calling tool",  # as models copy it from a gateway's transcripts
    "[Tool call:",
    "[tool_call:",
)
_OPENER = re.compile("|".join(map(re.escape, _OPENERS)))
# A tag that a sentence goes on from is its subject.
_MENTION = re.compile(rf"(?:{_OPENER.pattern})(?<=[>\]]) (?:and|is|[a-z]+ [a-z]+) ")
_OPENER_STARTS = {opener[:end] for opener in _OPENERS for end in range(1, len(opener))}
_LONGEST_OPENER = max(map(len, _OPENERS))
_SIGN_OF_OPENER = re.compile(r"[<\[`=✿]")  # each opener holds one, and most text has none
_CLOSER = re.compile(
    r"</[\w:｜]*(?:tool_?calls?|function\w*|invoke|tool_use|DSML｜+\w+)>"
    r"|<[|｜][\w▁]*(?:end|call)\w*[|｜]>|<tool_call\|>|<end_function_call>"
    r"|\[(?:/TOOL_CALL|END_TOOL_REQUEST)\]",
    re.IGNORECASE,
)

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
_NEW_PARAGRAPH = re.compile(r"\n\n\w++(?![({\n.:])")
_WORD = re.compile(r"[A-Za-z0-9_-]+")
_CODE = re.compile(
    r"```(?!tool_)[\w+#-]*+ *\r?\n(?:[^`]|`(?!``))*+```|~~~\w*+\n[^~]*+~~~|(?<!`)`[^`\n]++`"
)
_ALL_FENCED = re.compile(r"\s*+```(?:xml|json|text|)\n((?:[^`]|`(?!``))*+)```\s*+")

# A call with no markup at all, as the whole text: JSON, or Python.
_BARE_JSON = r"""\{\s*"(?:name|type|function|tool|tool_name|tool_calls)"\s*:"""
_BARE = re.compile(rf"\s*+(?:```\w*\s*+)?\[?\s*+(?:{_BARE_JSON}|[\w-]++\((?:\w+ ?=|[)\"']))")
_NAME_KEYS = ("name", "function", "tool", "tool_name", "function_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "params", "input", "tool_input")
_WRAPPER_KEYS = ("function", "function_call", "tool_call", "tool_calls")
_JSON_HEAD = re.compile(
    rf"""\s*+(?:```\w*\s*+)?\[?\s*+\{{\s*+"(?:{"|".join(_NAME_KEYS)})"\s*+:\s*+"(?:functions\.)?
    ([\w-]++)"\s*+,\s*+"(?:{"|".join(_ARGUMENT_KEYS)})"\s*+:""",
    re.VERBOSE,
)
_STRING = re.compile(r""" "(?:[^"\\]|\\.)*+"? | '(?:[^'\\]|\\.)*+'? """, re.VERBOSE | re.DOTALL)
_PYTHON_CALL = re.compile(r"([\w-]++)\((?:[^()]++|\([^()]*+\))*+\)")
_WORDS_AFTER_CALL = re.compile(rf"{_PYTHON_CALL.pattern},?\s++\w++[ ,]")
_MAY_BECOME_BARE = re.compile(r"""`{0,3}(?:(?<=`)\w*\s*)?\[?\s*(?:\{\s*(?:"\w*"?\s*)?)?""")

# The head of a call that has no opener, and ends the text. A server may have stripped its markup.
_UNMARKED = re.compile(
    r"""^(?:>>>|print\(|call:|Tool\ call:\ )?(?:functions\.|default_api[.:])?
        (?P<a>[\w-]++)(?::\d+)?(?:(?:\[ARGS\])?\s*+\{["\w]|\((?:\w++=|\{))
    | ^Action:\ *+(?P<b>[\w-]++)\s*+Action\ Input:
    | ^<(?P<tag>[\w-]++)(?=(?:>\s*+(?:<|\{\s*+")|\ )(?P<key>\w++))
    | ^(?:<\w++:function_calls>\s*+)?<\w++:invoke\ name="(?P<c>[\w-]++)"
    | (?:^Action:\s*+```json\s*+\[\s*+|\{\s*+"tool_uses"\s*+:\s*+\[\s*+)?
        \{\s*+"(?:name|tool|tool_name|recipient_name|action)"\s*+:\s*+"(?:functions\.)?
        (?P<d>[\w-]++)"\s*+,\s*+"(?:arguments|parameters|args|input|action_input)"\s*+:""",
    re.VERBOSE | re.MULTILINE,
)
_END_OF_UNMARKED = re.compile(r"[}\])>][ \n`]*+\Z")

# Text that none of these match holds no call. As one pattern, they search six times slower.
SIGNS_OF_CALL = (
    _OPENER.search,
    re.compile(END_CALL).search,
    _BARE.match,
    _END_OF_UNMARKED.search,
)


def split_thinking(text: str, tag: str = "think") -> tuple[str, str]:
    """Split a leading thought, with its tags, from the rest. Elsewhere the tag is just text."""
    thought, end, rest = text.partition(f"</{tag}>")
    # Some chat templates put the opening tag into the prompt, so only the closing one comes.
    half = end and thought.endswith("\n") and rest.startswith("\n") and f"<{tag}>" not in thought
    if not (half or thought.lstrip().startswith(f"<{tag}>")):
        return "", text
    rest = rest.lstrip()
    return text[: len(text) - len(rest)], rest


def lift_calls(reply: Reply, tools: Sequence[ToolSpec] = (), *, anywhere: bool = False) -> Reply:
    """Move calls out of a reply's text. With `anywhere`, a <tool_call> after words runs too."""
    text = reply.text
    is_mention = _MENTION.match(text.lstrip())
    if not is_mention and CALL in text and (anywhere or text.lstrip().startswith(CALL)):
        start = text.index(CALL)
        calls = _read_calls(text[start:], tools)
    elif not is_mention and (opener := _OPENER.match(text, len(text) - len(text.lstrip()))):
        start = opener.start()
        calls = _read_calls(text[start:], tools)
    elif leak := _find_leak(text, tools):
        start, name = leak
        calls = [Call(name, unparsed=LEAKED)]
    else:
        return reply
    last_block = text[start:].rpartition(CALL)[2]
    after = last_block.rpartition(END_CALL)[2] if END_CALL in last_block else ""
    # Some servers parse the markup and leave it in the text too.
    return reply.replace(text=(text[:start] + after).strip(), calls=reply.calls or tuple(calls))


def _find_leak(text: str, tools: Sequence[ToolSpec]) -> tuple[int, str] | None:
    """Find where a call that must not run starts, and its tool. A quotation is not one."""
    fenced = _ALL_FENCED.fullmatch(text)
    if fenced and _OPENER.match(fenced[1].lstrip()) and (name := _tool_named(fenced[1], tools)):
        return 0, name
    if name := _bare_call(text, {tool.name for tool in tools}):
        return 0, name

    prose = _CODE.sub(_blank, text)
    prose = _MENTION.sub(_blank, prose)
    opener = _OPENER.search(prose)
    if not opener or is_json(text):  # in JSON, markup can only be inside a string
        inside, _, after = prose.rpartition(END_CALL)
        # The chat template may have written the opening tag.
        if inside.rstrip().endswith(("}", "]", ")", ">")) and not after.strip():
            return 0, _tool_named(text, tools) or "unnamed"
        return _find_unmarked(text, prose, tools)
    start = opener.start()
    name = _tool_named(text[start:], tools)
    closers = list(_CLOSER.finditer(prose, start))
    if closers and not prose[closers[-1].end() :].strip():
        return start, name or "unnamed"
    stands_alone = prose[:start].rstrip(" \t")[-1:] in "\n.!。！"  # it starts a line or a sentence
    is_open = not closers and any(sign in prose[opener.end() :] for sign in "{(<")
    return (start, name) if name and (stands_alone or is_open) else None


def _blank(quotation: re.Match[str]) -> str:
    return "'" * len(quotation[0])


def _bare_call(text: str, names: set[str]) -> str:
    """Return the tool that a whole text calls with no markup, in JSON or in Python."""
    if head := _JSON_HEAD.match(text):  # whatever follows, since it may be cut off
        return head[1] if head[1] in names else ""
    if text.lstrip().startswith(("{", "[", "```")):
        with contextlib.suppress(ValueError):
            name = _called_in(parse_json(text))
            return name if name in names else ""
    code = _STRING.sub("", re.sub(r"\A\s*+```\w*", "", text)) if _BARE.match(text) else ""
    called: list[str] = _PYTHON_CALL.findall(code)
    is_all = called and not _PYTHON_CALL.sub("", code).strip("[],; \n`")
    return called[0] if is_all and names.issuperset(called) else ""


def _called_in(value: object) -> str:
    """Return the name in JSON that has the shape of a call, or of a list of calls."""
    if isinstance(value, list) and value:
        return _called_in(value[0])
    if not isinstance(value, dict):
        return ""
    if wrapped := [value[key] for key in _WRAPPER_KEYS if isinstance(value.get(key), dict | list)]:
        return _called_in(wrapped[0])
    names = [value[key] for key in _NAME_KEYS if isinstance(value.get(key), str)]
    is_definition = "description" in value and "parameters" in value
    has_arguments = any(key in value for key in _ARGUMENT_KEYS) and not is_definition
    return names[0].removeprefix("functions.") if names and has_arguments else ""


def _find_unmarked(text: str, prose: str, tools: Sequence[ToolSpec]) -> tuple[int, str] | None:
    """Find a call to a known tool that has no opener, is not quoted, and has no words after it."""
    fields = {tool.name: tool.schema.get("properties", {}) for tool in tools}
    heads = _UNMARKED.finditer(text) if _END_OF_UNMARKED.search(text) else ()
    for head in heads:
        name = next(filter(None, head.groups()))
        is_quoted = prose[head.start()] != text[head.start()]
        if name in fields and not is_quoted and (not head["tag"] or head["key"] in fields[name]):
            is_last = not _NEW_PARAGRAPH.search(text, head.end())
            if head["a"] and "(" in text[head.end("a") : head.end()]:
                is_last = not _WORDS_AFTER_CALL.match(_STRING.sub("", text[head.start("a") :]))
            is_inside_data = text.count("{", 0, head.start()) > text.count("}", 0, head.start())
            return (head.start(), name) if is_last and not is_inside_data else None
    return None


def _tool_named(text: str, tools: Sequence[ToolSpec]) -> str:
    """Return the first tool that the start of a text names, or nothing."""
    names = {tool.name for tool in tools}
    return next((word for word in _WORD.findall(text[:300]) if word in names), "")


def _read_calls(text: str, tools: Sequence[ToolSpec]) -> list[Call]:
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
        return [Call(_tool_named(block, tools) or "unnamed", unparsed=LEAKED)]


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


class TextFilter:
    """Passes streamed text on. It drops a leading thought, and holds back what may be a call."""

    def __init__(self, on_text: OnText, think_tag: str = "think") -> None:
        self._on_text = on_text
        self._think, self._end_think = f"<{think_tag}>", f"</{think_tag}>"
        self._held = ""  # text that the next piece will decide on
        self._suspect: list[str] = []  # all text from the start of a possible call
        self._has_thought = False
        self._step: OnText = self._opening
        self._is_clear = False  # it only watches for a call, and holds nothing back

    def feed(self, text: str) -> None:
        if text and self._is_clear and not _SIGN_OF_OPENER.search(text):
            self._on_text(text)
        else:
            self._step(text)
            self._is_clear = self._step == self._watching and not self._held

    def flush(self, *, had_calls: bool = False) -> None:
        """Pass on what was held back, unless it was a thought or turned out to hold calls."""
        if self._step == self._thinking or (had_calls and self._suspect):
            return
        rest = self._held + "".join(self._suspect)
        if rest.strip():
            self._on_text(rest)

    def _opening(self, text: str) -> None:
        held, self._held = self._held + text, ""
        start = held.lstrip()
        undecided = len(start) < 40 and _MAY_BECOME_BARE.fullmatch(start)
        if start.startswith(self._think) and not self._has_thought:
            self._has_thought = True
            self._step = self._thinking
            self._step(start)
        elif self._think.startswith(start) or undecided:
            self._held = held
        else:
            self._step = self._suspect.append if _BARE.match(start) else self._watching
            self._step(start if self._has_thought else held)

    def _thinking(self, text: str) -> None:
        thought, end, rest = (self._held + text).partition(self._end_think)
        self._held = "" if end else thought[-len(self._end_think) :]
        if end:
            self._step = self._opening
            self._step(rest)

    def _watching(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if opener := _OPENER.search(text):
            self._step = self._suspect.append
            self._step(text[opener.start() :])
            text = text[: opener.start()]
        else:
            for cut in range(max(len(text) - _LONGEST_OPENER, 0), len(text)):
                if not text[cut].isalpha() and text[cut:] in _OPENER_STARTS:
                    text, self._held = text[:cut], text[cut:]
                    break
        if text:
            self._on_text(text)
