"""What a request asks for.

The client sends the whole conversation, but the server has its own record of the thread. So only
the end is read: the user's new words, and their answers to what the run was waiting for.
"""

from collections import defaultdict
from itertools import takewhile
from typing import Any

import pydantic
from ag_ui import core as ag

from plainloop._util.text import short_hash
from plainloop.ag_ui.ids import FRONT_END, CallId
from plainloop.errors import SetupError
from plainloop.messages import Json, ToolSpec
from plainloop.runs.start import SubmitOptions
from plainloop.service.forms import Answers

MAX_RESUME_ENTRIES = 1000


class Request:
    def __init__(self, body: bytes) -> None:
        self.input = _parse(body)
        self.answers: dict[str, Answers] = defaultdict(Answers)  # by the id of each run
        self.said: list[ag.UserMessage] = []  # what starts a turn, unless it only answers
        messages = self.input.messages

        said_until = _end_of_last(messages, [each.role == "user" for each in messages])
        before = reversed(messages[:said_until])
        said = [*takewhile(lambda each: each.role == "user", before)][::-1]
        said_from = said_until - len(said)
        # Results just before the user's words count too, or those words would withdraw the calls.
        before = reversed(messages[:said_from])
        recent = [*takewhile(lambda each: each.role == "tool", before)]
        if said_until < len(messages):
            recent = messages[said_until:]
        answered = self._read_results(recent) | self._read_resume()

        answered_until = _end_of_last(messages, [_holds_any(each, answered) for each in messages])
        if not answered or 0 < answered_until <= said_from:
            self.said = [each for each in said if isinstance(each, ag.UserMessage)]
        if not (self.said or answered):
            raise SetupError("The request has nothing to act on: add a message of the user's.")

        # What the agent has said since is from an earlier attempt, and may be cut short.
        settled = max(said_until, answered_until) if answered_until or self.said else len(messages)
        after = takewhile(lambda each: each.role != "assistant", messages[settled:])
        self.kept = [*messages[:settled], *after]

    @property
    def goal(self) -> list[str | Json]:
        return [part for message in self.said for part in _parts(message.content)]

    @property
    def options(self) -> SubmitOptions:
        """Name the turn after its last message, since a client's retry has a new run id."""
        props = self.input.forwarded_props
        user = props.get("user") if isinstance(props, dict) else None
        if not isinstance(user, str | None):
            raise SetupError("forwardedProps.user names the user, so make it a string.")
        return {
            "thread": self.input.thread_id,
            "user": user or None,
            "key": short_hash(repr((self.input.thread_id, self.said[-1].id, self.goal))),
            "client_tools": list(map(_tool_spec, self.input.tools or ())),
        }

    def _read_results(self, messages: list[ag.Message]) -> set[str]:
        answered = set()
        for message in messages:
            if not isinstance(message, ag.ToolMessage):
                continue
            call = CallId.read(message.tool_call_id)
            if call and call.kind == FRONT_END:
                self.answers[call.run].results[call.item] = _result(message)
                answered.add(message.tool_call_id)
        return answered

    def _read_resume(self) -> set[str]:
        entries = self.input.resume or []
        if len(entries) > MAX_RESUME_ENTRIES:
            raise SetupError(f"Answer at most {MAX_RESUME_ENTRIES:,} interrupts in one request.")
        for entry in entries:
            call = CallId.read(entry.interrupt_id)
            if call is None:
                raise SetupError("There is no such interrupt: send its id back unchanged.")
            if entry.status == "cancelled":
                self.answers[call.run].deny.append(call.item)
            else:
                self.answers[call.run].add_form(call.kind, call.item, entry.payload)
        return {entry.interrupt_id for entry in entries}


def _parse(body: bytes) -> ag.RunAgentInput:
    try:
        given = ag.RunAgentInput.model_validate_json(body)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "the body"
        raise SetupError(f"Correct the request's JSON: {first['msg']}, at {place}.") from None
    if not given.thread_id:
        raise SetupError("threadId is empty: give each conversation an id of its own.")
    return given


def _end_of_last(messages: list[ag.Message], matches: list[bool]) -> int:
    """Give the position after the last message that matches, or 0 if none does."""
    return len(messages) - matches[::-1].index(True) if any(matches) else 0


def _holds_any(message: ag.Message, call_ids: set[str]) -> bool:
    if isinstance(message, ag.AssistantMessage):
        return any(call.id in call_ids for call in message.tool_calls or ())
    return isinstance(message, ag.ToolMessage) and message.tool_call_id in call_ids


def _parts(content: str | list[Any]) -> list[str | Json]:
    return [content] if isinstance(content, str) else list(map(_part, content))


def _part(part: Any) -> str | Json:
    if isinstance(part, ag.TextPart):
        return part.text
    if not isinstance(part.source, ag.DataSource):
        raise SetupError("Attach the file itself, with a source of the type data, not a link.")
    return {"file": {"file_data": f"data:{part.source.mime_type};base64,{part.source.value}"}}


def _result(message: ag.ToolMessage) -> str:
    parts = _parts(message.content)
    text = "\n".join(part if isinstance(part, str) else "[An attachment.]" for part in parts)
    return f"The call failed: {message.error}\n{text}".strip() if message.error else text


def _tool_spec(tool: ag.Tool) -> ToolSpec:
    schema = tool.parameters or {}
    if isinstance(schema, dict):
        schema = {"type": "object", "properties": {}} | schema
    return ToolSpec(tool.name, tool.description, schema)
