"""A model that says what you tell it to, for testing your own agents."""

from collections.abc import Callable, Iterable
from typing import Any

from plainloop._util.text import measure
from plainloop.errors import ModelError
from plainloop.messages import Call, ModelInfo, Rate, Reply, Request, Usage, measure_message
from plainloop.protocols import OnText

Line = str | Call | list[Call] | Reply | Exception


def call(name: str, /, **arguments: Any) -> Call:
    return Call(name, arguments)


class ScriptedModel:
    """Gives one reply for each request, in order, and keeps the requests in `requests`.

    A reply is text, a `call(...)`, a list of calls, a `Reply`, an exception to raise, or a
    function from the request to one of these.
    """

    def __init__(
        self,
        replies: Iterable[Line | Callable[[Request], Line]],
        *,
        price: tuple[float, float] = (0, 0),
        context_window: int | None = None,
    ) -> None:
        self.requests: list[Request] = []
        self._replies = iter([replies] if isinstance(replies, str) else replies)
        self._info = ModelInfo("scripted", (Rate(*price),), context_window)

    async def prepare(self) -> ModelInfo:
        return self._info

    async def complete(self, request: Request, on_text: OnText | None) -> Reply:
        self.requests.append(request)
        given = next(self._replies, ModelError("The ScriptedModel has no reply left."))
        line = given(request) if callable(given) else given
        if isinstance(line, Exception):
            raise line
        if isinstance(line, str):
            line = Reply(line)
        elif not isinstance(line, Reply):
            line = Reply(calls=(line,) if isinstance(line, Call) else tuple(line))
        read = measure(request.instructions).tokens
        read += sum(measure_message(message).tokens for message in request.messages)
        written = min(measure(line.text).tokens + 10 * len(line.calls), request.max_output)
        return line if line.usage else line.replace(usage=Usage(read, written))
