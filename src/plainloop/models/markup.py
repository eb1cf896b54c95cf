"""Markup that models write into their text: <think> and <tool_call>. Neither is the answer."""

import json
import re

from plainloop._util.json_repair import parse_json
from plainloop.messages import Call, Reply
from plainloop.protocols import OnText

THINK, END_THINK, CALL, END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"
_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"']{1,128})["']""")


def split_thinking(text: str) -> tuple[str, str]:
    """A leading <think> block with its tags, and the rest. Elsewhere the tag is just text."""
    thought, end, rest = text.partition(END_THINK)
    # Some chat templates put the opening tag into the prompt, so only the closing one comes.
    half = end and thought.endswith("\n") and rest.startswith("\n") and THINK not in thought
    if not (half or thought.lstrip().startswith(THINK)):
        return "", text
    rest = rest.lstrip()
    return text[: len(text) - len(rest)], rest


def lift_calls(reply: Reply, *, anywhere: bool = False) -> Reply:
    """Turn <tool_call> blocks into calls.

    Unless `anywhere` is set the text must start with one, since an answer may well quote the
    markup, for instance from a page that a tool fetched.
    """
    before, found, rest = reply.text.partition(CALL)
    if not found or (before.strip() and not anywhere):
        return reply
    calls = [call for block in rest.split(CALL) for call in _calls(block.partition(END_CALL)[0])]
    after = rest.rpartition(END_CALL)[2] if END_CALL in rest.rpartition(CALL)[2] else ""
    # Some servers parse the markup and leave it in the text too.
    return reply.replace(text=(before + after).strip(), calls=reply.calls or tuple(calls))


def _calls(block: str) -> list[Call]:
    try:
        parsed = parse_json(block)
        return [_call(item) for item in (parsed if isinstance(parsed, list) else [parsed])]
    except (ValueError, KeyError, TypeError):
        name = _NAME.search(block)
        # The prefix makes sure that this is never read as arguments.
        return [Call(name[1] if name else "unnamed", unparsed=CALL + block)]


def _call(item: dict[str, object]) -> Call:
    name, arguments = str(item["name"]), item.get("arguments", item.get("parameters", ""))
    return Call(name, unparsed=arguments if isinstance(arguments, str) else json.dumps(arguments))


class TextFilter:
    """Passes streamed text on, without a leading <think> block and without calls."""

    def __init__(self, on_text: OnText, *, anywhere: bool = False) -> None:
        self._on_text = on_text
        self._anywhere = anywhere
        self._held = ""
        self._thought = False
        self._step: OnText = self._opening

    def feed(self, text: str) -> None:
        self._step(text)

    def flush(self) -> None:
        if self._held.strip() and self._step != self._thinking:
            self._on_text(self._held)

    def _opening(self, text: str) -> None:
        held, self._held = self._held + text, ""
        start = held.lstrip()
        if start.startswith(THINK) and not self._thought:
            self._step, self._thought = self._thinking, True
            self._step(start)
        elif start.startswith(CALL):
            self._step = _discard
        elif THINK.startswith(start) or CALL.startswith(start):
            self._held = held
        else:
            self._step = self._watching if self._anywhere else self._on_text
            self._step(start if self._thought else held)

    def _thinking(self, text: str) -> None:
        thought, end, rest = (self._held + text).partition(END_THINK)
        self._held = "" if end else thought[-len(END_THINK) :]
        if end:
            self._step = self._opening
            self._step(rest)

    def _watching(self, text: str) -> None:
        text, found, _ = (self._held + text).partition(CALL)
        self._held = ""
        if found:
            self._step = _discard
        elif (cut := text.rfind("<")) >= 0 and CALL.startswith(text[cut:]):
            text, self._held = text[:cut], text[cut:]
        if text:
            self._on_text(text)


def _discard(text: str) -> None:
    pass
