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
from plainloop.service.forms import Answers

MAX_RESUME_ENTRIES = 1000


class Request:
    def __init__(self, body: bytes) -> None:
        self.input = _parse(body)
        self.answers: dict[str, Answers] = defaultdict(Answers)  # by the id of each run
        messages = self.input.messages

        said_until = _end_of_last([each.role == "user" for each in messages])
        said = _last_of_role("user", messages[:said_until])
        said_from = said_until - len(said)
        # Results just before the user's words count too, or those words would withdraw the calls.
        recent = messages[said_until:] or _last_of_role("tool", messages[:said_from])
        answered = self._read_results(recent) | self._read_resume()
        answered_until = _end_of_last([_holds_any(each, answered) for each in messages])

        # Beside answers, the user's words are new only if they come after the calls.
        starts_a_turn = not answered or 0 < answered_until <= said_from
        self.said: list[ag.UserMessage] = said if starts_a_turn else []
        if not (self.said or answered):
            raise SetupError("The request has nothing to act on: add a message of the user's.")

        # What the agent has said since is from an earlier attempt, and may be cut short.
        end = said_until if starts_a_turn else answered_until or len(messages)
        after = takewhile(lambda each: each.role != "assistant", messages[end:])
        self.kept = [*messages[:end], *after]
        self.asks_again = not answered and len(self.kept) < len(messages)

    @property
    def user(self) -> str | None:
        props = self.input.forwarded_props
        user = props.get("user") if isinstance(props, dict) else None
        if not isinstance(user, str | None):
            raise SetupError("forwardedProps.user names the user, so make it a string.")
        return user or None

    @property
    def tools(self) -> list[ToolSpec]:
        return list(map(_tool_spec, self.input.tools or ()))

    def key_of(self, message: ag.UserMessage) -> str:
        """Name a turn after its message, since a client's retry has a new run id."""
        return short_hash(repr((self.input.thread_id, message.id, message.content)))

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


def _end_of_last(matches: list[bool]) -> int:
    """Give the position after the last match, or 0 if there is none."""
    return len(matches) - matches[::-1].index(True) if any(matches) else 0


def _last_of_role(role: str, messages: list[ag.Message]) -> list[Any]:
    """Give the messages of this role that the list ends in."""
    return messages[_end_of_last([each.role != role for each in messages]) :]


def _holds_any(message: ag.Message, call_ids: set[str]) -> bool:
    if isinstance(message, ag.AssistantMessage):
        return any(call.id in call_ids for call in message.tool_calls or ())
    return isinstance(message, ag.ToolMessage) and message.tool_call_id in call_ids


def parts_of(content: str | list[Any]) -> list[str | Json]:
    return [content] if isinstance(content, str) else list(map(_part, content))


def _part(part: Any) -> str | Json:
    if isinstance(part, ag.TextPart):
        return part.text
    if not isinstance(part.source, ag.DataSource):
        raise SetupError("Attach the file itself, with a source of the type data, not a link.")
    return {"file": {"file_data": f"data:{part.source.mime_type};base64,{part.source.value}"}}


def _result(message: ag.ToolMessage) -> str:
    parts = parts_of(message.content)
    text = "\n".join(part if isinstance(part, str) else "[An attachment.]" for part in parts)
    return f"The call failed: {message.error}\n{text}".strip() if message.error else text


def _tool_spec(tool: ag.Tool) -> ToolSpec:
    schema = tool.parameters or {}
    if isinstance(schema, dict):
        schema = {"type": "object", "properties": {}} | schema
    return ToolSpec(tool.name, tool.description, schema)
