"""What a conversation's door puts to its user, and how it reads what comes back.

AG-UI's interrupts and MCP's elicitations show the same forms.
"""

from typing import Any

from plainloop._util.text import format_call
from plainloop.errors import SetupError
from plainloop.messages import Json
from plainloop.service.errors import Forbidden

# By the kind of the item. Each is flat, as MCP requires.
SCHEMAS: dict[str, Json] = {
    "approval": {
        "type": "object",
        "properties": {"approved": {"type": "boolean", "title": "Approve"}},
        "required": ["approved"],
    },
    "question": {
        "type": "object",
        "properties": {"answer": {"type": "string", "title": "Answer"}},
        "required": ["answer"],
    },
}


class Answers:
    """What a user says to the items of one run, in the terms of `RunService.decide`."""

    def __init__(self) -> None:
        self.approve: list[str] = []
        self.deny: list[str] = []
        self.results: dict[str, Any] = {}

    @property
    def ids(self) -> list[str]:
        return [*self.approve, *self.deny, *self.results]

    def add_form(self, kind: str, item_id: str, filled: object) -> None:
        """Take a filled form, or its bare value. Nothing but `true` approves."""
        match kind, filled:
            case "approval", {"editedArgs": _} | {"arguments": _}:
                raise Forbidden("Only staff may correct a call: deny it, and say what you want.")
            case "approval", True | {"approved": True}:
                self.approve.append(item_id)
            case "approval", False | {"approved": False}:
                self.deny.append(item_id)
            case "question", str(answer) | {"answer": str(answer)} if answer.strip():
                self.results[item_id] = answer
            case _:
                raise SetupError(
                    'Answer a confirmation with {"approved": true} or {"approved": false}, and a '
                    'question with {"answer": "some text"}.'
                )


def items_for_user(view: Json) -> list[Json]:
    """List a view's items that are put to the user. Staff's view holds their own as well."""
    return [item for item in view.get("pending", ()) if item["approver"] == "user"]


def prompt_for(item: Json) -> str:
    """Give the question; or the reason to confirm, with the exact call."""
    if item["kind"] == "question":
        return str(item["why"])
    return f"{item['why']}\n{format_call(item['name'], item['arguments'])}".strip()
