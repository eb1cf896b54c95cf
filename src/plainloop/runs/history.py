"""OpenAI-style messages, in and out, for users who keep their conversations elsewhere."""

import logging
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from plainloop.errors import SetupError
from plainloop.messages import (
    Call,
    Media,
    Message,
    parsed,
    read_content,
    safe_name,
    with_distinct_ids,
)
from plainloop.runs.result import is_notice
from plainloop.state import UNKNOWN

NO_RESULT = "No result was recorded: the call may or may not have taken effect."


def read_history(history: Iterable[Any]) -> tuple[Message, ...]:
    """Read messages as a strict provider wants them: each call with its result, under its own id.

    A message is not `ok` if it leaves a call's outcome unknown, or is our notice and no answer.
    """
    reader = _Reader()
    for index, given in enumerate(history):
        try:
            reader.read(given.model_dump() if hasattr(given, "model_dump") else given)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            problem = f"history[{index}] is not an OpenAI-style message ({error})."
            raise SetupError(problem) from None
    reader.close_turn()
    return tuple(reader.messages)


class _Reader:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._taken: set[str] = set()
        # The latest turn's calls that have no result yet, by the id that the history gave each.
        self._unanswered: dict[object, deque[Call]] = defaultdict(deque)

    def read(self, item: Mapping[str, Any]) -> None:
        role: Any = "system" if item["role"] == "developer" else item["role"]
        text, media = read_content(item.get("content") or "")
        if role == "tool":
            self._read_result(item.get("tool_call_id"), text, media)
            return
        if role not in ("system", "user", "assistant"):
            raise ValueError(f"there is no role {role!r}")
        self.close_turn()
        given_calls = item.get("tool_calls") or []
        calls = with_distinct_ids(list(map(_call, given_calls)), self._taken)
        for given, call in zip(given_calls, calls, strict=True):
            self._taken.add(call.id)
            self._unanswered[given.get("id")].append(call)
        if text or media or calls:
            ok = not (role == "assistant" and is_notice(text))
            self.messages.append(Message(role, text, "history", calls, ok=ok, media=media))

    def close_turn(self) -> None:
        for calls in self._unanswered.values():
            for call in calls:
                self.messages.append(
                    Message("tool", NO_RESULT, "history", call_id=call.id, ok=False)
                )
        self._unanswered.clear()

    def _read_result(self, given_id: object, text: str, media: tuple[Media, ...]) -> None:
        if not self._taken:
            # The history is the last few messages, and its start has cut a call from its result.
            logging.getLogger("plainloop").info("A result that opens the history is left out.")
            return
        if not self._unanswered[given_id]:
            raise ValueError("no call just before it has its tool_call_id")
        call = self._unanswered[given_id].popleft()
        ok = UNKNOWN not in text and NO_RESULT not in text
        result = Message("tool", text or "(empty)", "history", call_id=call.id, ok=ok, media=media)
        self.messages.append(result)


def _call(item: Mapping[str, Any]) -> Call:
    arguments = item["function"].get("arguments") or {}
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return parsed(Call(safe_name(item["function"]["name"]), {}, item.get("id") or "", text))
