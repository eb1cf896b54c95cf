"""Whether a small model should call a tool: it drafts calls, and its own certainty decides.

Left alone it calls something whatever it is asked, makes up arguments, and calls again once it
has the result. The probabilities of the tokens that it writes give the first two away.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile
from statistics import fmean
from typing import NamedTuple

from plainloop.messages import Call, Json, Request, ToolSpec
from plainloop.models.formats.markup import CALL, END_CALL

MAX_CALLS = 12  # greedy decoding can go round in circles

# Chosen for SmolLM2-1.7B; docs/local-models.md says how.
MAX_DOUBT = 0.005
USUAL_PROSE = 0.02
MAX_SURPRISE = 2  # one token that the grammar forced must not condemn a call

# Forcing picks its own split into tokens, and the split of "}} is how SmolLM2 ends its list.
_HEADER = '%llguidance {"no_forcing": true}'
_STRING = r'"(?:[^"\\]|\\.)*"'
_STRING_OR_NUMBER = re.compile(rf'{_STRING}|(?<=": )(-?\d+(?:\.\d+)?)[,}}]')


class Token(NamedTuple):
    text: bytes  # it may be part of a character
    surprise: float  # minus the log of its probability, before any constraint


class Draft:
    """A list of calls as the model wrote it under `grammar`."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        self._tokens = tokens
        self._starts = [0, *accumulate(len(token.text) for token in tokens)]
        # One character for each byte, so that positions in the text are positions in the tokens.
        self._text = b"".join(token.text for token in tokens).decode("latin-1")

    def doubt(self, prose: float) -> float:
        """High where no tool fits. `prose` is the chance that the reply would start with a word."""
        # A phrase that the model composes, such as a mail's text, is uncertain by nature.
        phrases = [m.span() for m in re.finditer(_STRING, self._text) if len(m[0].split()) > 3]
        end = len(self._text.partition(END_CALL)[0])
        surprises = [
            min(token.surprise, MAX_SURPRISE)
            for token, start in zip(self._tokens, self._starts, strict=False)
            if len(CALL) < start <= end and not any(left < start < right for left, right in phrases)
        ]
        # Later in a conversation words are likely whatever is needed, hence the cap.
        return fmean(surprises or [0]) * math.sqrt(min(prose, USUAL_PROSE))

    def guessed(self, prompt: str) -> set[float]:
        """Numeric arguments that the prompt does not hold, and that had less than even odds."""
        known = {float(number) for number in re.findall(r"\d+(?:\.\d+)?", prompt)}
        return {
            float(match[1])
            for match in _STRING_OR_NUMBER.finditer(self._text)
            if match[1]
            and abs(float(match[1])) not in known
            and sum(self._surprises(*match.span())) > math.log(2)
        }

    def _surprises(self, left: int, right: int) -> Iterator[float]:
        for token, start in zip(self._tokens, self._starts, strict=False):
            if start < right and start + len(token.text) > left:
                yield token.surprise


def worth_offering(request: Request, chance: float) -> list[ToolSpec]:
    """The tools to draft with, given the chance that the reply would start with a call."""
    shortened = any(m.role == "tool" and "read_result(" in m.text for m in request.messages)
    builtin = {"escalate": chance > 0.5, "read_result": shortened}
    tools = [tool for tool in request.tools if not tool.builtin or builtin.get(tool.name, True)]
    return tools if chance > 0.02 else []


def unrepeated(calls: Sequence[Call], request: Request) -> list[Call]:
    """The calls that have not been made since the user last spoke."""
    since_goal = takewhile(lambda message: message.source != "goal", reversed(request.messages))
    made = [call.replace(id="") for message in since_goal for call in message.calls]
    return [call for call in calls if call not in made]


def grammar(tools: Sequence[ToolSpec], *, parallel: bool) -> str:
    """A list of valid calls, spaced as in the prompt, in the Lark dialect of llguidance."""
    more = f'(", " call){{0,{MAX_CALLS - 1}}}' if parallel else ""
    rules = [
        f'start: "{CALL}[" call {more} "]{END_CALL}"',
        "call: " + " | ".join(f"call_{index}" for index in range(len(tools))),
    ]
    for index, tool in enumerate(tools):
        opening = json.dumps(f'{{"name": "{tool.name}", "arguments": ')
        rules.append(f'call_{index}: {opening} arguments_{index} "}}"')
        rules += _arguments(f"arguments_{index}", tool.schema)
    return "\n".join([_HEADER, *rules])


def _arguments(rule: str, schema: Json) -> list[str]:
    """Optional ones may come anywhere: in a fixed order, one that was passed over is lost."""
    if not schema.get("properties") or schema.get("additionalProperties"):
        closed = {"additionalProperties": False} if "properties" in schema else {}
        return [f"{rule}: {_json({'type': 'object'} | closed | schema)}"]
    shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    rules: list[str] = []
    required: list[str] = []
    optional: list[str] = []
    for index, (name, value) in enumerate(schema["properties"].items()):
        key = json.dumps(json.dumps(name, ensure_ascii=False) + ": ", ensure_ascii=False)
        rules.append(f"{rule}_{index}: {key} {rule}_{index}_value")
        rules.append(
            f"{rule}_{index}_value: {_json(shared | (value if isinstance(value, dict) else {}))}"
        )
        (required if name in schema.get("required", ()) else optional).append(f"{rule}_{index}")
    extra, some = f"({' | '.join(optional)})", f"{{0,{len(optional)}}}"
    before, after = (f'({extra} ", "){some}', f'(", " {extra}){some}') if optional else ("", "")
    body = before + ' ", " '.join(f" {name} {after}" for name in required)
    body = body if required else f"({extra} {after})?"
    return [f'{rule}: "{{" {body} "}}"', *rules]


def answer_grammar(schema: Json | None) -> str:
    """JSON in the schema; else any text that does not open like a call."""
    if schema:
        return f"{_HEADER}\nstart: {_json(schema)}"
    # In GBNF, since llguidance knows one end token, and it may not be the one that the model uses.
    return r"root ::= [^<\[{ \t\n] .*"


def _json(schema: Json) -> str:
    # With free spacing a small model can write blanks for ever. "lenient" skips the keywords
    # that cannot be enforced here; validation checks them afterwards.
    style = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return "%json " + json.dumps(schema | {"x-guidance": style | {"lenient": True}})
