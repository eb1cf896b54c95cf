"""Markup that models write into their text: thoughts, and calls that a server did not parse.

Neither is the answer. This file notices them, and `leaks.py` judges what may be a call.
"""

import re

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
OPENER = re.compile("|".join(map(re.escape, _OPENERS)))
_OPENER_STARTS = {opener[:end] for opener in _OPENERS for end in range(1, len(opener))}
_LONGEST_OPENER = max(map(len, _OPENERS))
_SIGN_OF_OPENER = re.compile(r"[<\[`=✿]")  # each opener holds one, and most text has none

# A call with no markup at all, as the whole text: JSON, or Python.
_BARE_JSON = r"""\{\s*"(?:name|type|function|tool|tool_name|tool_calls)"\s*:"""
BARE = re.compile(rf"\s*+(?:```\w*\s*+)?\[?\s*+(?:{_BARE_JSON}|[\w-]++\((?:\w+ ?=|[)\"']))")
_MAY_BECOME_BARE = re.compile(r"""`{0,3}(?:(?<=`)\w*\s*)?\[?\s*(?:\{\s*(?:"\w*"?\s*)?)?""")

# How a call ends that has words before it, and no opener.
END_OF_UNMARKED = re.compile(r"[}\])>][ \n`]*+\Z")

# Text that none of these match holds no call. As one pattern, they search six times slower.
SIGNS_OF_CALL = (
    OPENER.search,
    re.compile(END_CALL).search,
    BARE.match,
    END_OF_UNMARKED.search,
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
            self._step = self._suspect.append if BARE.match(start) else self._watching
            self._step(start if self._has_thought else held)

    def _thinking(self, text: str) -> None:
        thought, end, rest = (self._held + text).partition(self._end_think)
        self._held = "" if end else thought[-len(self._end_think) :]
        if end:
            self._step = self._opening
            self._step(rest)

    def _watching(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if opener := OPENER.search(text):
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
