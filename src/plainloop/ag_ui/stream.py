"""A run's events, as AG-UI's. It gets only what the service shows the caller."""

import os
from collections.abc import Iterator
from typing import Any

import msgspec
from ag_ui import core as ag

from plainloop import events
from plainloop.ag_ui.ids import FRONT_END, INTERNAL, CallId
from plainloop.ag_ui.request import Request
from plainloop.messages import Call, Json
from plainloop.service import forms
from plainloop.service.views import SENT_BACK

Events = Iterator[ag.BaseEvent]


class Translator:
    """Keeps track of the client's messages, so that it can take back text that was void."""

    def __init__(self, request: Request, run_id: str, *, streams_text: bool) -> None:
        self._input = request.input
        self._run_id = run_id
        self._streams_text = streams_text
        self._messages = list(request.kept)
        self._message_ids = {message.id for message in request.kept}
        self._front_end_tools = {tool.name for tool in request.input.tools or ()}
        self._chosen: dict[str, Call] = {}
        self._text_id = ""  # of the message that is open
        self._pieces: list[str] = []
        self._said = ""  # in this stream
        self._answer: list[
            ag.AssistantMessage
        ] = []  # the last reply, after those that it continues
        self._was_cut_off = False
        self._reasoning_id = ""

    def start(self) -> Events:
        yield ag.RunStartedEvent(
            thread_id=self._input.thread_id,
            run_id=self._input.run_id,
            protocol_version=ag.PROTOCOL_VERSION,
            metadata={"id": self._run_id},
        )
        if len(self._messages) < len(self._input.messages):
            yield self._snapshot()

    def hear(self, event: events.Event | Json) -> Events:
        """Translate an event of staff's, or the part of one that anyone else is shown."""
        match event:
            case events.TextDelta(text=text) | {"type": "TextDelta", "text": text}:
                if self._streams_text:
                    yield from self._add_text(text)
            case events.ReasoningDelta(text=text):
                yield from self._add_reasoning(text)
            case events.Replied(calls=calls) | events.Chosen(calls=calls):
                self._chosen |= {call.id: call for call in calls}
                yield from self._end_reply()
            case {"type": "Replied"}:
                yield from self._end_reply()
            case events.Noted(why=why) | {"type": "Noted", "why": why}:
                self._was_cut_off |= why == "cut_off"
                if why in SENT_BACK:
                    yield from self._take_back_answer()
            case events.RequestFailed() | {"type": "RequestFailed"}:
                yield from self._take_back_reply()
            case events.Decided(arguments=dict(corrected)):
                if call := self._chosen.get(event.id.partition("@")[0]):
                    self._chosen[call.id] = call.replace(arguments=corrected)
            case events.CallStarted() if event.name not in self._front_end_tools:
                if call := self._chosen.get(event.call_id):
                    yield from self._call(self._internal_id(call.id), call.name, call.arguments)
            case events.CallFinished():
                yield from self._result(self._internal_id(event.call_id), event.text)
            case events.Progress():
                shown = {"name": event.name, "text": event.text}
                shown_numbers = {"done": event.done, "total": event.total}
                yield self._activity("progress", event.call_id, shown | shown_numbers)
            case {"type": "Progress", "done": done, "total": total}:
                yield self._activity("progress", "", {"done": done, "total": total})
            case events.Planned():
                steps = list(map(msgspec.structs.asdict, event.steps))
                yield self._activity("plan", "", {"steps": steps})

    def finish(self, views: list[Json]) -> Events:
        """Send what the client still lacks of each run's end, until one waits for the user."""
        yield from self._take_back_reply()  # one that never ended
        for view in views:
            if items := forms.items_for_user(view):
                break
            if not self._said.strip().endswith(view["text"].strip()):
                yield from self._add_text(view["text"])
                yield from self._end_reply()

        interrupts, for_front_end = [], []
        for item in items:
            call_id = str(CallId(item["kind"], view["id"], item["id"]))
            yield from self._call(call_id, item["name"], item["arguments"])
            if item["kind"] == FRONT_END:
                for_front_end.append(call_id)
            else:
                interrupts.append(_interrupt(call_id, item))
        yield ag.RunFinishedEvent(
            thread_id=self._input.thread_id,
            run_id=self._input.run_id,
            result=view["answer"],
            outcome=(
                ag.RunFinishedInterruptOutcome(interrupts=interrupts)
                if interrupts
                else ag.RunFinishedSuccessOutcome(pending_tool_call_ids=for_front_end or None)
            ),
            metadata={"id": view["id"], "outcome": view["outcome"]},
        )

    def _add_text(self, text: str) -> Events:
        yield from self._end_reasoning()
        if not self._text_id:
            self._text_id = _new_id()
            yield ag.TextMessageStartEvent(message_id=self._text_id, role="assistant")
        self._pieces.append(text)
        yield ag.TextMessageContentEvent(message_id=self._text_id, delta=text)

    def _end_reply(self) -> Events:
        yield from self._end_reasoning()
        if not self._was_cut_off:
            self._answer = []
        self._was_cut_off = False
        if self._text_id:
            text = "".join(self._pieces)
            self._said += text
            self._answer.append(ag.AssistantMessage(id=self._text_id, content=text))
            self._messages.append(self._answer[-1])
            yield from self._end_text()

    def _take_back_answer(self) -> Events:
        if self._answer:
            text = "".join(message.content or "" for message in self._answer)
            self._said = self._said.removesuffix(text)
            self._messages = [each for each in self._messages if each not in self._answer]
            self._answer = []
            yield self._snapshot()

    def _take_back_reply(self) -> Events:
        yield from self._end_reasoning()
        if self._text_id:
            yield from self._end_text()
            yield self._snapshot()

    def _end_text(self) -> Events:
        yield ag.TextMessageEndEvent(message_id=self._text_id)
        self._text_id = ""
        self._pieces = []

    def _add_reasoning(self, text: str) -> Events:
        if not self._reasoning_id:
            self._reasoning_id = _new_id()
            yield ag.ReasoningStartEvent(message_id=self._reasoning_id)
            yield ag.ReasoningMessageStartEvent(message_id=self._reasoning_id)
        yield ag.ReasoningMessageContentEvent(message_id=self._reasoning_id, delta=text)

    def _end_reasoning(self) -> Events:
        if self._reasoning_id:
            yield ag.ReasoningMessageEndEvent(message_id=self._reasoning_id)
            yield ag.ReasoningEndEvent(message_id=self._reasoning_id)
            self._reasoning_id = ""

    def _call(self, call_id: str, name: str, arguments: Json) -> Events:
        """Show a call once, in a message of its own that has the call's id."""
        if call_id in self._message_ids:
            return
        text = msgspec.json.encode(arguments).decode()
        call = ag.ToolCall(id=call_id, function=ag.FunctionCall(name=name, arguments=text))
        self._keep(ag.AssistantMessage(id=call_id, tool_calls=[call]))
        yield ag.ToolCallStartEvent(
            tool_call_id=call_id, tool_call_name=name, parent_message_id=call_id
        )
        yield ag.ToolCallArgsEvent(tool_call_id=call_id, delta=text)
        yield ag.ToolCallEndEvent(tool_call_id=call_id)

    def _result(self, call_id: str, text: str) -> Events:
        result_id = f"result:{call_id}"
        if call_id in self._message_ids and result_id not in self._message_ids:
            self._keep(ag.ToolMessage(id=result_id, tool_call_id=call_id, content=text))
            yield ag.ToolCallResultEvent(message_id=result_id, tool_call_id=call_id, content=text)

    def _internal_id(self, call_id: str) -> str:
        """Name a call as the client knows it: one that was confirmed has its interrupt's id."""
        confirmed = str(CallId("approval", self._run_id, call_id))
        if confirmed in self._message_ids:
            return confirmed
        return str(CallId(INTERNAL, self._run_id, call_id))

    def _activity(self, kind: str, of: str, content: dict[str, Any]) -> ag.BaseEvent:
        message_id = f"{kind}:{self._run_id}:{of}"
        return ag.ActivitySnapshotEvent(message_id=message_id, activity_type=kind, content=content)

    def _keep(self, message: ag.Message) -> None:
        self._messages.append(message)
        self._message_ids.add(message.id)

    def _snapshot(self) -> ag.BaseEvent:
        return ag.MessagesSnapshotEvent(messages=list(self._messages))


def _interrupt(call_id: str, item: Json) -> ag.Interrupt:
    return ag.Interrupt(
        id=call_id,
        reason="tool_call" if item["kind"] == "approval" else "input_required",
        message=forms.prompt_for(item),
        tool_call_id=call_id,
        response_schema=forms.SCHEMAS[item["kind"]],
    )


def _new_id() -> str:
    return os.urandom(12).hex()
