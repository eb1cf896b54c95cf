"""Fitting a conversation to a model that takes only some media, or only some orders of roles."""

import logging
from collections.abc import Sequence
from itertools import groupby

from plainloop.errors import ModelError
from plainloop.messages import Media, Message, Request


def without_media(
    messages: Sequence[Message], model: str, *, images: bool, pdf: bool
) -> list[Message]:
    """Put a note in place of each attachment that the model cannot take.

    Raises ModelError for one that the user has just sent, since the answer depends on it and a
    fallback model may take it.
    """

    def is_accepted(media: Media) -> bool:
        return pdf if _kind(media) == "PDF" else images

    fitted = []
    for message in messages:
        refused = [media for media in message.media if not is_accepted(media)]
        if refused and message is messages[-1] and message.role == "user":
            raise ModelError(
                f"{model} takes no {_kind(refused[0])} here: give it the text, or use a model "
                "that does.",
                blames_prompt=False,  # leaving out anything else would not help
            )
        if refused:
            logging.getLogger("plainloop").warning(
                "%s takes no %s: a note is sent in its place.", model, _kind(refused[0])
            )
            notes = [f"[An attached {_kind(media)} cannot be shown to you.]" for media in refused]
            message = message.replace(
                text="\n".join([message.text, *notes]).strip(),
                media=tuple(filter(is_accepted, message.media)),
            )
        fitted.append(message)
    return fitted


def _kind(media: Media) -> str:
    return "PDF" if media.mime == "application/pdf" else "image"


def without_system_role(request: Request) -> Request:
    """Move the instructions to the start of the user's first turn."""
    opening = [Message("user", request.instructions, "runtime")] if request.instructions else []
    return request.replace(instructions="", messages=alternate([*opening, *request.messages]))


def alternate(messages: Sequence[Message]) -> list[Message]:
    """Join the messages of one role that stand in a row, and let the user speak first."""
    spoken = (m.replace(role="user") if m.role == "system" else m for m in messages)
    turns: list[Message] = []
    for role, group in groupby(spoken, lambda message: message.role):
        if role == "tool":
            turns += group
        else:
            turns.append(_join(list(group)))
    if turns and turns[0].role == "assistant":  # a caller's own history may open with a greeting
        turns.insert(0, Message("user", "Hello.", "runtime"))
    return turns


def _join(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    sources = dict.fromkeys(message.source for message in messages)
    return messages[-1].replace(  # only the last can have calls
        text="\n\n".join(message.text for message in messages if message.text),
        source=" + ".join(filter(None, sources)),
        media=tuple(media for message in messages for media in message.media),
    )
