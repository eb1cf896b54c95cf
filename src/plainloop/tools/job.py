"""A call that is fit to run, and what makes two calls the same."""

import hashlib
import json
from decimal import Decimal
from functools import cached_property
from typing import Any

from plainloop.events import CallFinished, Status
from plainloop.state import CallState
from plainloop.tools.render import render
from plainloop.tools.tool import Tool


class ValidatedCall:
    def __init__(self, progress: CallState, tool: Tool) -> None:
        """Raises ValueError, with words for the model, if the arguments are not valid."""
        self.progress, self.call, self.tool = progress, progress.call, tool
        self.arguments = self.fresh_arguments()

    def fresh_arguments(self) -> dict[str, Any]:
        """New objects each time, so that whoever changes one cannot change what runs next."""
        return self.tool.validate(self.call.arguments)

    @cached_property
    def signature(self) -> str:
        """The same for the same call, whether it says 149, 149.0 or "149", or spells a default."""
        properties, given = self.tool.schema["properties"], {}
        once, again = self.fresh_arguments(), self.fresh_arguments()
        for name, raw in self.call.arguments.items():
            text = _spell(once[name])
            # A model's field may default to a new id each time, or hide its value.
            if text != _spell(again[name]) or "*****" in text:
                text = _spell(raw)
            schema = properties.get(name)
            if text != _spell(schema.get("default") if isinstance(schema, dict) else None):
                given[name] = text
        return short_hash(json.dumps([self.tool.name, given], sort_keys=True))

    def result(self, text: str, status: Status = "ok", **more: Any) -> CallFinished:
        return CallFinished(self.call.id, self.tool.name, text, status, **more)


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _spell(value: Any) -> str:
    text, is_json, _ = render(float(value) if isinstance(value, Decimal) else value)
    plain = json.loads(text, parse_float=_whole_if_it_is) if is_json else text
    return json.dumps(plain, sort_keys=True)


def _whole_if_it_is(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
