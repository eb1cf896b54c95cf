"""OpenAI's Responses format. Nothing is stored there: each request holds the whole prompt."""

from collections.abc import Mapping
from typing import Any

from plainloop._util.json_repair import PLACEHOLDERS, join_arguments
from plainloop.messages import Call, Finish, Json, Media, Message, Reply, Request, ToolSpec
from plainloop.models.formats.base import (
    Part,
    Reader,
    Wire,
    as_text,
    decode_object,
    name_and_description,
    openai_usage,
    raw,
    read_finish,
)
from plainloop.protocols import OnText


class ResponsesWire(Wire):
    path = "/responses"
    history = "input"

    def reader(self, on_text: OnText | None) -> Reader:
        return _ResponsesReader(self, on_text)

    async def complete(
        self, request: Request, on_text: OnText | None, credentials: Mapping[str, str]
    ) -> Reply:
        reply = await super().complete(request, on_text, credentials)
        # llama-server calls a reply "completed" even when the cap has cut it off.
        capped = reply.usage and reply.usage.output_tokens == request.max_output
        return reply.replace(finish="length") if capped and reply.finish == "stop" else reply

    def opening(self, request: Request, tools: list[ToolSpec]) -> Json:
        body: Json = {"model": self.model, "input": []}
        if self.provider.instructions_in_input and request.instructions:
            body["input"].append(raw({"role": "developer", "content": request.instructions}))
        else:
            body["instructions"] = request.instructions
        body |= {"store": False, "include": ["reasoning.encrypted_content"]} | self.options
        if effort := body.pop("reasoning_effort", None):
            body["reasoning"] = {"effort": effort} | body.get("reasoning", {})
        if tools:
            # Left unsaid, strict is on, and a model then makes up every optional argument.
            kind = {"type": "function", "strict": False}
            specs = [name_and_description(tool) | {"parameters": tool.schema} for tool in tools]
            body["tools"] = raw([kind | spec for spec in specs])
            if not request.parallel:
                body["parallel_tool_calls"] = False
        if output := self.output_format(request):
            body["text"] = raw({"format": {"type": "json_schema"} | output} | body.get("text", {}))
        return body

    def extend(self, history: list[Any], messages: list[Message], previous_role: str) -> None:
        for message in messages:
            history += map(raw, self._items(message))

    def closing(self, request: Request, stream: bool) -> Json:
        body: Json = {"max_output_tokens": request.max_output, "stream": stream}
        if request.answer_only and request.tools:
            body["tool_choice"] = "none"
        return body

    def _items(self, message: Message) -> list[Json]:
        if message.role == "assistant":
            items = [self._item(*part) for part in self.parts(message)]
            while items and items[-1].get("type") == "reasoning":  # refused with nothing after it
                items.pop()
            return items
        content: Any = message.text
        if message.media:
            words = [{"type": "input_text", "text": content}] if content.strip() else []
            content = [*words, *map(_media, message.media)]
        if message.role == "tool":
            call_id = self.call_id(message.call_id)
            return [{"type": "function_call_output", "call_id": call_id, "output": content}]
        return [{"role": message.role, "content": content}]

    def _item(self, part: str | Call | None, own: Json) -> Json:
        if isinstance(part, Call):
            call = {"name": part.name, "arguments": as_text(part.arguments)}
            return own | {"type": "function_call", "call_id": self.call_id(part.id)} | call
        if part is None:
            return own
        item = own | {"type": "message", "role": "assistant"}
        if "id" not in own:
            return item | {"content": part}
        text = {"type": "output_text", "text": part, "annotations": []}
        return item | {"status": "completed", "content": [text]}


def _media(media: Media) -> Json:
    if media.mime == "application/pdf":
        return {"type": "input_file", "filename": media.name or "file.pdf", "file_data": media.url}
    return {"type": "input_image", "image_url": media.url, "detail": "auto"}


class _ResponsesReader(Reader):
    def __init__(self, wire: Wire, on_text: OnText | None) -> None:
        super().__init__(wire, on_text)
        self._items: list[Json] = []
        self._arguments: dict[str, Any] = {}  # by the id of their item
        self._pieces: dict[str, list[str]] = {}  # of those, as they were streamed
        self._response: Json | None = None

    def event(self, data: bytes) -> bool:
        kind, event = self.typed_event(data)
        match kind.removeprefix("response."):
            case "output_text.delta" if self.on_text:
                self.on_text(event["delta"])
            case "reasoning_summary_text.delta" | "reasoning_text.delta" if self.on_reasoning:
                self.on_reasoning(event["delta"])
            case "output_item.added":
                self.begun = True
            case "function_call_arguments.delta" if event.get("item_id"):
                self._pieces.setdefault(event["item_id"], []).append(event.get("delta") or "")
            case "function_call_arguments.done" if event.get("item_id"):
                self._arguments[event["item_id"]] = event.get("arguments")
            case "output_item.done":
                self._items.append(event["item"])
            case "completed" | "incomplete" | "failed" as status:
                self._end({"status": status} | event["response"])
            case "error":
                raise self.failure(event)
        return self._response is not None

    def body(self, data: bytes) -> None:
        self._end(self.decode(data, decode_object))

    def _end(self, response: Json) -> None:
        if response.get("error") or response.keys().isdisjoint(("output", "status")):
            self.begun |= bool(response.get("output"))
            error = response.get("error")
            raise self.failure(error if isinstance(error, dict) else response)
        if response.get("status", "completed") in ("completed", "incomplete"):
            self._response = response

    def _arguments_of(self, item: Json, output: list[Json]) -> str:
        """Find a call's arguments, which a gateway may give in only one of their four places."""
        arguments = as_text(item.get("arguments") or "")
        if arguments in ("", *PLACEHOLDERS) and (item_id := item.get("id")):
            copies = [other.get("arguments") for other in output if other.get("id") == item_id]
            if len(copies) < 2:  # or else the id tells no call from another
                streamed = "".join(self._pieces.get(item_id, ()))
                places = [self._arguments.get(item_id), *copies, streamed]
                found = map(as_text, filter(None, places))
                arguments = next((text for text in found if text not in PLACEHOLDERS), arguments)
        return join_arguments([arguments])

    def reply(self) -> Reply | None:
        if (response := self._response) is None:
            return None
        items = max(self._items, response.get("output") or [], key=len)
        finish: Finish = "stop"
        if "incomplete" in (response.get("status"), *(item.get("status") for item in items)):
            reason = (response.get("incomplete_details") or {}).get("reason")
            finish = "refused" if reason and read_finish(reason) == "refused" else "length"
        thoughts = [item for item in items if item["type"] == "reasoning"]
        # An id ties an item to the reasoning before it, which cannot go back without its content.
        replayable = all(item.get("encrypted_content") or item.get("content") for item in thoughts)
        kept = ("id", "phase") if thoughts and replayable else ("phase",)
        answered = any(item.get("phase") == "final_answer" for item in items)
        parts: list[Part] = []
        for item in items:
            own = {key: item[key] for key in kept if item.get(key)}
            if item["type"] == "function_call":
                arguments = self._arguments_of(item, response.get("output") or [])
                call = Call(item["name"], id=item.get("call_id") or "", unparsed=arguments)
                parts.append((call, own))
            elif item["type"] == "message" and not (answered and own.get("phase") == "commentary"):
                pieces = item.get("content") or ()
                finish = "refused" if any(piece.get("refusal") for piece in pieces) else finish
                parts.append(("".join(piece.get("text") or "" for piece in pieces), own))
            elif replayable:
                parts.append((None, item))
        usage = openai_usage(response.get("usage"), "input_tokens", "output_tokens")
        return self.assemble(parts, finish, usage)
