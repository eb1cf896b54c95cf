"""OpenAI-style messages, in and out, for users who keep their conversations elsewhere."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

import msgspec

from plainloop._util.text import encodable
from plainloop.errors import SetupError
from plainloop.messages import Call, Media, Message, parsed, safe_name, with_distinct_ids

Content = str | Sequence[str | Media | PathLike[str] | Mapping[str, Any]]

NO_RESULT = "No result was recorded: the call may or may not have taken effect."


def read_content(content: Content) -> tuple[str, tuple[Media, ...]]:
    """Text, or a list of texts, Media, file paths and OpenAI-style parts."""
    parts = [_part(part) for part in (content if isinstance(content, list | tuple) else [content])]
    text = "\n".join(part for part in parts if isinstance(part, str))
    return encodable(text), tuple(part for part in parts if isinstance(part, Media))


def _part(part: Any) -> str | Media:
    if isinstance(part, str | Media):
        return part
    if isinstance(part, PathLike):
        try:
            return Media.from_file(part)
        except OSError as error:
            raise SetupError(f"Cannot attach {part} ({error.strerror}): check the path.") from None
    match part:
        case {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"image_url": {"url": str(url)}} | {"file": {"file_data": str(url)}}:
            kind, found, data = url.removeprefix("data:").partition(";base64,")
            if not found:
                raise SetupError(
                    "Attach the file itself, as Media or a data: URL, not a link to it."
                )
            name = file.get("filename") if isinstance(file := part.get("file"), dict) else None
            try:
                content = base64.b64decode(data)
            except ValueError:
                raise SetupError("An attachment's data is not base64: encode it again.") from None
            return Media(content, kind, str(name or ""))
    raise SetupError(f"A message holds text, Media or file paths, not {type(part).__name__}.")


def read_history(history: Iterable[Any]) -> tuple[Message, ...]:
    """As messages that a strict provider accepts: each call has its result, under a distinct id."""
    messages: list[Message] = []
    taken: set[str] = set()
    unanswered: list[tuple[object, Call]] = []  # with the id that the history gave each

    def close_turn() -> None:
        messages.extend(
            Message("tool", NO_RESULT, "history", (), c.id, False) for _, c in unanswered
        )
        unanswered.clear()

    for index, given in enumerate(history):
        try:
            item = given.model_dump() if hasattr(given, "model_dump") else given
            role: Any = "system" if item["role"] == "developer" else item["role"]
            text, media = read_content(item.get("content") or "")
            if role == "tool":
                ids = [given_id for given_id, _ in unanswered]
                if item.get("tool_call_id") not in ids:
                    raise ValueError("no call just before it has its tool_call_id")
                _, call = unanswered.pop(ids.index(item.get("tool_call_id")))
                messages.append(
                    Message("tool", text or "(empty)", "history", (), call.id, True, media)
                )
                continue
            if role not in ("system", "user", "assistant"):
                raise ValueError(f"there is no role {role!r}")
            close_turn()
            given_calls = item.get("tool_calls") or []
            calls = with_distinct_ids(list(map(_call, given_calls)), taken)
            taken.update(call.id for call in calls)
            unanswered.extend(zip((c.get("id") for c in given_calls), calls, strict=True))
            if text or media or calls:
                messages.append(Message(role, text, "history", calls, media=media))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            problem = f"history[{index}] is not an OpenAI-style message ({error})."
            raise SetupError(problem) from None
    close_turn()
    return tuple(messages)


def _call(item: Mapping[str, Any]) -> Call:
    arguments = item["function"].get("arguments") or {}
    text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return parsed(Call(safe_name(item["function"]["name"]), {}, item.get("id") or "", text))
