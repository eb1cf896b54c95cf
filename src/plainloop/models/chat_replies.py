"""Reading a Chat Completions reply, however a server spells and cuts it."""

from typing import Any

import msgspec

from plainloop.errors import ModelError
from plainloop.messages import Call, Finish, Json, Reasoning, Reply
from plainloop.models.markup import split_thinking
from plainloop.models.wire import Reader, Wire, as_text, openai_usage
from plainloop.protocols import OnText

_FINISH: dict[str, Finish] = {
    "length": "length",
    "model_length": "length",
    "model_context_window_exceeded": "length",
    "content_filter": "refused",
    "sensitive": "refused",
}
_BROKEN = ("error", "abort", "network_error", "insufficient_system_resource")


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class _ToolCall(msgspec.Struct):
    index: int | None = None
    id: str | int | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Delta(msgspec.Struct):
    content: str | list[Json] | None = None
    tool_calls: list[_ToolCall] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Json] | None = None
    encrypted_content: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    usage: Json | None = None
    error: Any = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Json | None = None
    error: Any = None
    base_resp: Json | None = None  # where MiniMax puts its errors


_decode = msgspec.json.Decoder(_Chunk).decode


class _PartialCall:
    def __init__(self, index: int | None, call_id: str) -> None:
        self.index, self.id, self.name = index, call_id, ""
        self.arguments: list[str] = []
        self.extra: Any = None

    def add(self, piece: _ToolCall) -> None:
        function = piece.function or _Function()
        if function.name and function.name != self.name:  # some servers repeat it, some split it
            self.name += function.name
        if function.arguments is not None and function.arguments != "":
            self.arguments.append(as_text(function.arguments))
        self.id = self.id or str(piece.id or "")
        self.extra = piece.extra_content or self.extra

    def is_followed_by(self, piece: _ToolCall) -> bool:
        """Whether the piece starts another call, although its index does not say so."""
        if piece.id and self.id and str(piece.id) != self.id:
            return bool(piece.function and piece.function.name)
        if not (piece.function and piece.function.name and self.arguments):
            return False
        if not self.arguments[-1].rstrip().endswith("}"):
            return False
        try:
            msgspec.json.decode("".join(self.arguments))
        except msgspec.DecodeError:
            return False
        # A server that repeats the id and name in every chunk may close with an empty one.
        repeated = piece.id and piece.function.name == self.name
        return bool(piece.function.arguments) or not repeated


class ChatReader(Reader):
    def __init__(self, wire: Wire, on_text: OnText | None) -> None:
        super().__init__(wire, on_text)
        self._text: list[str] = []
        self._calls: list[_PartialCall] = []
        self._by_index: dict[int | None, _PartialCall] = {}
        self._reasoning: dict[str, list[Any]] = {}
        self._usage: Json | None = None
        self._finish: Finish | None = None

    def event(self, data: bytes) -> None:
        if data.rstrip() == b"[DONE]":
            self._finish = self._finish or "stop"
        elif data:
            self._chunk(_decode(data))

    def body(self, data: bytes) -> None:
        chunk = _decode(data)
        self._chunk(chunk)
        if chunk.choices is None:
            raise self.failure(msgspec.Raw(data))
        self._finish = self._finish or "stop"

    def _chunk(self, chunk: _Chunk) -> None:
        self._usage = chunk.usage or self._usage
        if chunk.error or (chunk.base_resp and chunk.base_resp.get("status_code")):
            raise self.failure(chunk.error or chunk.base_resp)
        for choice in chunk.choices or ():
            if choice.error:
                raise self.failure(choice.error)
            if delta := choice.delta or choice.message:
                self._delta(delta, whole=choice.delta is None)
            if reason := choice.finish_reason:
                if reason in _BROKEN:
                    raise ModelError(f"The reply broke off ({reason}).", "transient", billed=True)
                self._finish = _FINISH.get(reason) or self._finish or "stop"
            self._usage = choice.usage or self._usage

    def failure(self, error: Any) -> ModelError:
        self.begun = bool(self._text or self._calls or self._reasoning)
        return super().failure(error)

    def _delta(self, delta: _Delta, *, whole: bool) -> None:
        if text := delta.content:
            if not isinstance(text, str):
                if thought := [piece for part in text for piece in part.get("thinking") or ()]:
                    self._reasoning.setdefault("chunk", []).append(_text_of(thought))
                text = _text_of(text)
            self._text.append(text)
            if self.on_text:
                self.on_text(text)
        if delta.refusal:
            self._finish = "refused"
        if delta.reasoning_content is not None:
            self._reasoning.setdefault("reasoning_content", []).append(delta.reasoning_content)
        if delta.reasoning:
            self._reasoning.setdefault("reasoning", []).append(delta.reasoning)
        if delta.encrypted_content:
            self._reasoning["encrypted_content"] = [delta.encrypted_content]
        if delta.reasoning_details:
            details = self._reasoning.setdefault("reasoning_details", [])
            for detail in delta.reasoning_details:
                if whole or not (details and _joins(details[-1], detail)):
                    details.append(detail)
        for piece in delta.tool_calls or ():
            call = None if whole else self._call_for(piece)
            if call is None:
                self._calls.append(call := _PartialCall(piece.index, str(piece.id or "")))
            self._by_index[piece.index] = self._by_index[None] = call
            call.add(piece)

    def _call_for(self, piece: _ToolCall) -> _PartialCall | None:
        """The call that a piece continues. Few servers fill in index and id as OpenAI does."""
        call = self._by_index.get(piece.index)
        if call and piece.id and str(piece.id) != call.id:
            same = (
                c for c in reversed(self._calls) if (c.id, c.index) == (str(piece.id), piece.index)
            )
            call = next(same, call)
        return None if call is None or call.is_followed_by(piece) else call

    def reply(self) -> Reply | None:
        if self._finish is None:
            return None
        think, text = split_thinking("".join(self._text))
        calls = tuple(Call(c.name, {}, c.id, "".join(c.arguments)) for c in self._calls)
        state: Json = {"think": think} if think else {}
        if "chunk" in self._reasoning:
            state["chunk"] = "".join(self._reasoning.pop("chunk"))
        if self._reasoning:
            state["fields"] = {
                name: parts if name == "reasoning_details" else "".join(parts)
                for name, parts in self._reasoning.items()
            }
        if any(extras := [call.extra for call in self._calls]):
            state["calls"] = extras
        details = self._reasoning.get("reasoning_details")
        signed = details is not None and any(detail.get("signature") for detail in details)
        apart = self.wire.provider.reasoning_apart
        usage = openai_usage(self._usage, "prompt_tokens", "completion_tokens", apart)
        reasoning = Reasoning(self.wire.origin, state, signed) if state else None
        return Reply(text, calls, self._finish, usage, reasoning)


def _text_of(parts: list[Json]) -> str:
    return "".join(part["text"] for part in parts if isinstance(part.get("text"), str))


def _joins(detail: Json, piece: Json) -> bool:
    """Add a streamed piece to the reasoning detail that it continues, if it does."""
    field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(piece.get("type", ""))
    if not field or any(detail.get(key) != piece.get(key) for key in ("type", "index")):
        return False
    if detail.get("signature"):  # that closed it
        return False
    text = detail.pop(field, None) or ""  # as its only holder, we add to it without copying it
    text += piece.get(field) or ""
    detail |= {key: value for key, value in piece.items() if value} | {field: text}
    return True
