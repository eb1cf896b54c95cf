"""Anthropic's Messages format."""

import base64
from typing import Any, ClassVar, NamedTuple

from plainloop._util.json_repair import PLACEHOLDERS, join_arguments
from plainloop.messages import Call, Json, Media, Message, Reply, Request, ToolSpec, Usage
from plainloop.models.formats.base import (
    Part,
    Reader,
    Wire,
    as_text,
    decode_object,
    name_and_description,
    raw,
    read_counts,
    read_finish,
)
from plainloop.protocols import OnText

MIN_THINKING = 1024


class MessagesWire(Wire):
    path = "/v1/messages"
    headers: ClassVar = {"anthropic-version": "2023-06-01"}

    def reader(self, on_text: OnText | None) -> Reader:
        return _MessagesReader(self, on_text)

    def opening(self, request: Request, tools: list[ToolSpec]) -> Json:
        body: Json = {"model": self.model, "messages": []} | self.options
        if request.instructions.strip():
            # The body's mark caches this conversation. This one caches what all runs share.
            mark = {key: body[key] for key in ["cache_control"] if key in body}
            body["system"] = raw([{"type": "text", "text": request.instructions} | mark])
        if tools:
            specs = [name_and_description(tool) | {"input_schema": tool.schema} for tool in tools]
            body["tools"] = raw(specs)
            if not request.parallel:
                body["tool_choice"] = {"type": "auto", "disable_parallel_tool_use": True}
        config = {"effort": body.pop("reasoning_effort")} if "reasoning_effort" in body else {}
        if (output := self.output_format(request)) and output["strict"]:
            config["format"] = raw({"type": "json_schema", "schema": output["schema"]})
        if config:
            body["output_config"] = config | body.get("output_config", {})
        return body

    def extend(self, history: list[Any], messages: list[Message], previous_role: str) -> None:
        for message in messages:
            role = "assistant" if message.role == "assistant" else "user"
            # Roles alternate, and the results of one turn's calls share one message.
            if not history or history[-1]["role"] != role:
                history.append({"role": role, "content": []})
            history[-1]["content"] += map(raw, self._blocks(message) or _content("", ()))

    def closing(self, request: Request, stream: bool) -> Json:
        room = request.max_output
        body: Json = {"max_tokens": room, "stream": stream}
        if self.thinking_budget >= room and "thinking" in self.options:  # it must fit inside
            smaller = self.options["thinking"] | {"budget_tokens": room // 2}
            body["thinking"] = smaller if room // 2 >= MIN_THINKING else {"type": "disabled"}
        if request.answer_only and request.tools:
            body["tool_choice"] = {"type": "none"}
        return body

    def _blocks(self, message: Message) -> list[Json]:
        if message.role == "tool":
            result = {"type": "tool_result", "tool_use_id": self.call_id(message.call_id)}
            content = _content(message.text, message.media)
            return [result | {"content": content, "is_error": not message.ok}]
        if message.role != "assistant":
            return _content(message.text, message.media)
        blocks: list[Json] = []
        for part, own in self.parts(message):
            if isinstance(part, Call):
                call = {"id": self.call_id(part.id), "name": part.name, "input": part.arguments}
                blocks.append({"type": "tool_use"} | call)
            elif part is None or part.strip():
                blocks.append(own or {"type": "text", "text": part})
        return blocks


def _content(text: str, attached: tuple[Media, ...]) -> list[Json]:
    """Build a message's blocks. Neither a blank text nor an empty message is accepted."""
    blocks: list[Json] = [{"type": "text", "text": text}] if text.strip() else []
    for media in attached:
        data = base64.b64encode(media.data).decode()
        source = {"type": "base64", "media_type": media.mime, "data": data}
        kind = "document" if media.mime == "application/pdf" else "image"
        blocks.append({"type": kind, "source": source})
    return blocks or [{"type": "text", "text": "(empty)"}]


class _Block(NamedTuple):
    opening: Json
    pieces: dict[str, list[str]]  # of each field, as they were streamed


class _MessagesReader(Reader):
    def __init__(self, wire: Wire, on_text: OnText | None) -> None:
        super().__init__(wire, on_text)
        self._blocks: list[_Block] = []
        self._by_index: dict[int, _Block] = {}  # some gateways give every block the same one
        self._usage: Json = {}
        self._stop: str | None = None

    def event(self, data: bytes) -> bool:
        kind, event = self.typed_event(data)
        match kind:
            case "content_block_delta":
                index = event["index"]
                block = self._by_index.get(index) or self._open(index, {"type": "text"})
                for field, piece in event["delta"].items():
                    if field != "type" and isinstance(piece, str):
                        block.pieces.setdefault(field, []).append(piece)
                        if field == "text" and self.on_text:
                            self.on_text(piece)
                        elif field == "thinking" and self.on_reasoning:
                            self.on_reasoning(piece)
            case "content_block_start":
                self.begun = True
                block = self._open(event["index"], event["content_block"])
                if self.on_text and block.opening.get("text"):
                    self.on_text(block.opening["text"])
            case "message_start":
                self._count(event["message"])
            case "message_delta":
                self._stop = event["delta"].get("stop_reason") or self._stop
                self._count(event)
            case "message_stop":
                self._stop = self._stop or "end_turn"
            case "error":
                raise self.failure(event)
        return kind == "message_stop"

    def body(self, data: bytes) -> None:
        message = self.decode(data, decode_object)
        if not isinstance(message.get("content"), list):
            raise self.failure(message)
        self._blocks = [_Block(block, {}) for block in message["content"]]
        self._stop = message.get("stop_reason") or "end_turn"
        self._count(message)

    def _open(self, index: int, opening: Json) -> _Block:
        """Start a block, unless the stream has just started the very same one."""
        if self._blocks[-1:] != [(opening, {})]:
            self._blocks.append(_Block(opening, {}))
        self._by_index[index] = self._blocks[-1]
        return self._blocks[-1]

    def _count(self, holder: Json) -> None:
        """Note the counts, which are totals so far. A later event may leave some out."""
        self._usage |= {name: count for name, count in (holder.get("usage") or {}).items() if count}

    def reply(self) -> Reply | None:
        if self._stop is None:
            return None
        if self._stop == "schema_enforcement_failed":  # its calls must not run
            return Reply(usage=self._read_usage())
        parts = [_part(*block) for block in self._blocks]
        return self.assemble(parts, read_finish(self._stop), self._read_usage(), bound=True)

    def _read_usage(self) -> Usage | None:
        usage = self._usage
        counts = read_counts(
            [
                usage.get("input_tokens"),
                usage.get("output_tokens"),
                usage.get("cache_read_input_tokens"),
                usage.get("cache_creation_input_tokens"),
                usage.get("output_tokens_details", {}).get("thinking_tokens"),
            ]
        )
        if counts is None:
            return None
        uncached, output, cache_read, cache_write, reasoning = counts
        given = uncached + cache_read + cache_write  # Anthropic counts the three apart
        if not given or (self._blocks and not output):
            return None  # half a bill would pass for a cheap one
        return Usage(
            input_tokens=given,
            output_tokens=output,
            cache_read_tokens=cache_read,
            cache_write_tokens=cache_write,
            reasoning_tokens=reasoning,
        )


def _part(block: Json, pieces: dict[str, list[str]]) -> Part:
    if block["type"] == "tool_use":
        arguments = join_arguments(pieces.get("partial_json", []))
        if arguments.strip() in ("", *PLACEHOLDERS):
            arguments = as_text(block.get("input") or {})
        return Call(block["name"], id=block.get("id") or "", unparsed=arguments), {}
    block = block | {name: (block.get(name) or "") + "".join(pieces[name]) for name in pieces}
    return (block.get("text") or "", {}) if block["type"] == "text" else (None, block)
