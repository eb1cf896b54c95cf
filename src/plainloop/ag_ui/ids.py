"""The ids of tool calls and interrupts. They grant nothing: the service checks each use."""

from typing import NamedTuple, Self

FRONT_END = "event"  # the kind of item that a call of the front end's tool is
INTERNAL = "call"  # no item, but a call that is shown to staff


class CallId(NamedTuple):
    kind: str  # of the item, or INTERNAL
    run: str
    item: str

    def __str__(self) -> str:
        return ":".join(self)

    @classmethod
    def read(cls, text: str) -> Self | None:
        parts = text.split(":", 2)
        return cls(*parts) if len(parts) == 3 else None
