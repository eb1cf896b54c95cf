"""A small model's draft of its calls, and what the probabilities of its tokens give away."""

import math
import re
from collections.abc import Sequence
from itertools import accumulate, takewhile
from statistics import fmean
from typing import NamedTuple

from plainloop.messages import Call, Reply, Request, ToolSpec, parsed
from plainloop.models.formats.leaks import lift_calls
from plainloop.models.formats.markup import CALL, END_CALL

MAX_SURPRISE = 2  # one token that the grammar forced must not condemn a call

_STRING = r'"(?:[^"\\]|\\.)*"'
_STRING_OR_NUMBER = re.compile(rf'{_STRING}|(?<=": )(-?\d+(?:\.\d+)?)[,}}]')


class Token(NamedTuple):
    text: bytes  # it may be part of a character
    surprise: float  # minus the log of its probability, before any constraint


class Draft:
    """Calls as the model wrote them under a grammar."""

    def __init__(self, text: str, tokens: Sequence[Token], *, cut_off: bool = False) -> None:
        self.text = text
        self.cut_off = cut_off
        self.calls = tuple(map(parsed, lift_calls(Reply(text)).calls))
        self._tokens = tokens
        self._starts = [0, *accumulate(len(token.text) for token in tokens)]
        # One character for each byte, so that positions in this are positions in the tokens.
        self._bytes = b"".join(token.text for token in tokens).decode("latin-1")

    def mean_surprise(self) -> float:
        """Measure how unsure the model was of its calls. It is high where no tool fits."""
        # A phrase that the model composes, such as a mail's text, is uncertain by nature.
        phrases = [m.span() for m in re.finditer(_STRING, self._bytes) if len(m[0].split()) > 3]
        end = len(self._bytes.partition(END_CALL)[0])
        surprises = [
            min(token.surprise, MAX_SURPRISE)
            for token, start in zip(self._tokens, self._starts, strict=False)
            if len(CALL) < start <= end and not any(left < start < right for left, right in phrases)
        ]
        return fmean(surprises or [0])

    def guessed_numbers(self, prompt: str) -> set[float]:
        """Find numeric arguments that the prompt lacks, and that had less than even odds."""
        known = {float(number) for number in re.findall(r"\d+(?:\.\d+)?", prompt)}
        return {
            float(match[1])
            for match in _STRING_OR_NUMBER.finditer(self._bytes)
            if match[1]
            and abs(float(match[1])) not in known
            and self._surprise_between(*match.span()) > math.log(2)
        }

    def _surprise_between(self, left: int, right: int) -> float:
        return sum(
            token.surprise
            for token, start in zip(self._tokens, self._starts, strict=False)
            if start < right and start + len(token.text) > left
        )


def usable_tools(request: Request) -> list[ToolSpec]:
    """List the tools, but read_result only once a shortened result has pointed to it."""
    if any(m.role == "tool" and "read_result" in m.text for m in request.messages):
        return list(request.tools)
    return [tool for tool in request.tools if not (tool.builtin and tool.name == "read_result")]


def tools_to_offer(request: Request, call_chance: float) -> list[ToolSpec]:
    """List the tools to draft with. A model that would rather answer does not get to give up."""
    tools = usable_tools(request)
    if call_chance > 0.5:
        return tools
    return [tool for tool in tools if not (tool.builtin and tool.name == "escalate")]


def new_calls(calls: Sequence[Call], request: Request) -> list[Call]:
    """Keep the calls that have not been made since the user last spoke."""
    since_goal = takewhile(lambda message: message.source != "goal", reversed(request.messages))
    made = [call.replace(id="") for message in since_goal for call in message.calls]
    return [call for call in calls if call not in made]
