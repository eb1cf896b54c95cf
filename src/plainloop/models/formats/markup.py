"""Markup that models write into their text: thoughts, and calls that a server did not parse.

Neither is the answer. A call that opens the text is read, and runs if it is whole. One that
follows other words could be a quotation, so it never runs: the model is asked to make it properly.
"""

import json
import re
from collections.abc import Iterator, Sequence

from plainloop._util.json_repair import parse_json
from plainloop.messages import LEAKED, Call, Json, Reply, ToolSpec
from plainloop.protocols import OnText

CALL, END_CALL = "<tool_call>", "</tool_call>"

# How each family of models opens a call.
_OPENERS = (
    CALL,  # Hermes, Qwen, GLM, SmolLM
    "<tool_calls>",  # Hunyuan
    "<function=",  # Qwen Coder, Llama
    "<function_call",  # Claude, Granite
    "<invoke name=",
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
    "<|action_start|>",  # InternLM
    "<|START_ACTION|>",  # Command
    "<|channel|>commentary to=",  # gpt-oss
    "to=functions.",
    "<start_function_call>",  # Gemma
    "```tool_code",
    "```tool_call",
    "<｜tool▁call",  # DeepSeek
    "<｜DSML｜",
    "[TOOL_CALLS]",  # Mistral
    "[TOOL_CALL]",
    "[TOOL_REQUEST]",  # LM Studio
    "functools[",  # Phi
)
_OPENER = re.compile("|".join(map(re.escape, _OPENERS)))
_OPENER_STARTS = {opener[:end] for opener in _OPENERS for end in range(1, len(opener))}
_LONGEST_OPENER = max(map(len, _OPENERS))
_SIGN_OF_OPENER = re.compile(r"[<\[`=✿]")  # each opener holds one, and most text has none
_CLOSER = re.compile(
    r"</[\w:｜]*(?:tool_?calls?|function\w*|invoke|tool_use|DSML｜\w+)>"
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
_CODE = re.compile(r"```(?!tool_)\w*\n(?:[^`]|`(?!``))*+```|(?<!`)`[^`\n]++`")

# A call with no markup at all, as the whole text: JSON, or Python.
_BARE_JSON = r"""\{\s*"(?:name|type|function|tool|tool_name|tool_calls)"\s*:"""
_BARE = re.compile(rf"\s*+(?:```\w*\s*+)?\[?\s*+(?:{_BARE_JSON}|[\w-]++\((?:\w+=|\)))")
_ARGUMENT_KEY = re.compile(r'"(?:arguments|parameters|args|input)"\s*:')
_MAY_BECOME_BARE = re.compile(r"""`{0,3}(?:(?<=`)\w*\s*)?\[?\s*(?:\{\s*(?:"\w*"?\s*)?)?""")

# The head of a call that has no opener, and ends the text. A server may have stripped its markup.
_UNMARKED = re.compile(
    r"""^(?:>>>|print\(|call:)?(?:functions\.|default_api[.:])?
        (?P<a>[\w-]++)(?::\d+)?(?:\s*+\{["\w]|\((?:\w++=|\{))
    | ^Action:\ *+(?P<b>[\w-]++)\s*+Action\ Input:
    | ^<(?P<c>[\w-]++)>\s*+<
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
    if CALL in text and (anywhere or text.lstrip().startswith(CALL)):
        start = text.index(CALL)
        calls = _read_calls(text[start:], tools)
    elif opener := _OPENER.match(text, len(text) - len(text.lstrip())):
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
    if _BARE.match(text) and text.rstrip(" \n`").endswith(("}", "]", ")")):
        is_json = "{" in text.partition("(")[0]
        name = _tool_named(
            " ".join(_json_names(text)) if is_json else text.partition("(")[0], tools
        )
        if name and (not is_json or _ARGUMENT_KEY.search(text)):
            return 0, name

    prose = _CODE.sub(lambda code: "'" * len(code[0]), text)
    opener = _OPENER.search(prose)
    if not opener:
        if prose.rstrip().endswith(END_CALL):  # the chat template wrote the opening tag
            return 0, _tool_named(text, tools) or "unnamed"
        return _find_unmarked(text, prose, tools)
    start = opener.start()
    name = _tool_named(text[start:], tools)
    closers = list(_CLOSER.finditer(prose, start))
    if closers and not prose[closers[-1].end() :].strip():
        return start, name or "unnamed"
    starts_line = not prose[:start].rpartition("\n")[2].strip()
    is_open = not closers and any(sign in prose[opener.end() :] for sign in "{(<")
    return (start, name) if name and (starts_line or is_open) else None


def _find_unmarked(text: str, prose: str, tools: Sequence[ToolSpec]) -> tuple[int, str] | None:
    """Find a call to a known tool that has no opener, is not quoted, and has no words after it."""
    names = {tool.name for tool in tools}
    heads = _UNMARKED.finditer(text) if _END_OF_UNMARKED.search(text) else ()
    for head in heads:
        name = next(filter(None, head.groups()))
        is_quoted = prose[head.start()] != text[head.start()]
        if name in names and not is_quoted:
            is_last = not _NEW_PARAGRAPH.search(text, head.end())
            is_inside_data = text.count("{", 0, head.start()) > text.count("}", 0, head.start())
            return (head.start(), name) if is_last and not is_inside_data else None
    return None


def _json_names(text: str) -> list[str]:
    return re.findall(r'"(?:name|function|tool|tool_name)"\s*:\s*"([^"]{1,128})"', text)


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
    name, arguments = str(item["name"]), item.get("arguments", item.get("parameters", ""))
    return Call(name, unparsed=arguments if isinstance(arguments, str) else json.dumps(arguments))


def _calls_with_heads(text: str, tools: Sequence[ToolSpec]) -> Iterator[Call]:
    fields = {tool.name: tool.schema.get("properties", {}) for tool in tools}
    position = 0
    while head := _HEAD.search(text, position):
        name = next(filter(None, head.groups()))
        try:
            arguments, position = _read_arguments(text, head.end(), fields.get(name, {}))
        except (ValueError, RecursionError):
            yield Call(name, unparsed=LEAKED)
            return
        yield Call(name, unparsed=arguments)


def _read_arguments(text: str, position: int, fields: Json) -> tuple[str, int]:
    """Read arguments, in JSON or in tags. Return them as JSON, with the place where they end."""
    if brace := re.compile(r"\s*(?=\{)").match(text, position):
        _, end = json.JSONDecoder(strict=False).raw_decode(text, brace.end())
        return text[brace.end() : end], end
    arguments: Json = {}
    while argument := _ARGUMENT.match(text, position):
        key, value = (group for group in argument.groups() if group is not None)
        if key in arguments or "<parameter" in value or "<arg_key>" in value:
            raise ValueError("an argument is repeated, or is not closed")
        arguments[key] = _typed(value, fields.get(key))
        position = argument.end()
    closer = _END_OF_ARGUMENTS.match(text, position)
    if not closer:
        raise ValueError("the call is not closed")
    return json.dumps(arguments), closer.end()


def _typed(value: str, field: object) -> object:
    """Read a value that has no quotes: as text if the parameter takes text, and else as JSON."""
    choices = [field, *field.get("anyOf", ())] if isinstance(field, dict) else []
    types = str([choice.get("type") for choice in choices if isinstance(choice, dict)])
    if "string" in types and not ("null" in types and value in ("null", "None")):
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
