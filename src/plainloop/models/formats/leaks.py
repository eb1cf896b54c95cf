"""Finding the calls that have leaked into a reply's text.

A call that opens the text is read, and runs if it is whole. One that follows other words could be a
quotation, so it never runs: the model is asked to make it properly.
"""

import contextlib
import re
from collections.abc import Sequence

from plainloop._util.json_repair import is_json, parse_json
from plainloop.messages import LEAKED, Call, Reply, ToolSpec
from plainloop.models.formats.markup import BARE, CALL, END_CALL, END_OF_UNMARKED, OPENER
from plainloop.models.formats.text_calls import read_calls, tool_named

# A tag that a sentence goes on from is its subject.
_MENTION = re.compile(rf"(?:{OPENER.pattern})(?<=[>\]]) (?:and|is|[a-z]+ [a-z]+) ")
_CLOSER = re.compile(
    r"</[\w:｜]*(?:tool_?calls?|function\w*|invoke|tool_use|DSML｜+\w+)>"
    r"|<[|｜][\w▁]*(?:end|call)\w*[|｜]>|<tool_call\|>|<end_function_call>"
    r"|\[(?:/TOOL_CALL|END_TOOL_REQUEST)\]",
    re.IGNORECASE,
)
_NEW_PARAGRAPH = re.compile(r"\n\n\w++(?![({\n.:])")
_CODE = re.compile(
    r"```(?!tool_)[\w+#-]*+ *\r?\n(?:[^`]|`(?!``))*+```|~~~\w*+\n[^~]*+~~~|(?<!`)`[^`\n]++`"
)
_ALL_FENCED = re.compile(r"\s*+```(?:xml|json|text|)\n((?:[^`]|`(?!``))*+)```\s*+")

# The parts of a call that is the whole text, in JSON or in Python.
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


def lift_calls(reply: Reply, tools: Sequence[ToolSpec] = (), *, anywhere: bool = False) -> Reply:
    """Move calls out of a reply's text. With `anywhere`, a <tool_call> after words runs too."""
    text = reply.text
    is_mention = _MENTION.match(text.lstrip())
    if not is_mention and CALL in text and (anywhere or text.lstrip().startswith(CALL)):
        start = text.index(CALL)
        calls = read_calls(text[start:], tools)
    elif not is_mention and (opener := OPENER.match(text, len(text) - len(text.lstrip()))):
        start = opener.start()
        calls = read_calls(text[start:], tools)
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
    if fenced and OPENER.match(fenced[1].lstrip()) and (name := tool_named(fenced[1], tools)):
        return 0, name
    if name := _bare_call(text, {tool.name for tool in tools}):
        return 0, name

    prose = _CODE.sub(_blank, text)
    prose = _MENTION.sub(_blank, prose)
    opener = OPENER.search(prose)
    if not opener or is_json(text):  # in JSON, markup can only be inside a string
        inside, _, after = prose.rpartition(END_CALL)
        # The chat template may have written the opening tag.
        if inside.rstrip().endswith(("}", "]", ")", ">")) and not after.strip():
            return 0, tool_named(text, tools) or "unnamed"
        return _find_unmarked(text, prose, tools)
    start = opener.start()
    name = tool_named(text[start:], tools)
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
    code = _STRING.sub("", re.sub(r"\A\s*+```\w*", "", text)) if BARE.match(text) else ""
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
    heads = _UNMARKED.finditer(text) if END_OF_UNMARKED.search(text) else ()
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
