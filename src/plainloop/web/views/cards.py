"""What a person needs to see in order to decide an open item, or to deal with a stopped run."""

from typing import Any, NamedTuple

from plainloop.events import Cause
from plainloop.messages import Json, Message
from plainloop.protocols import Journal, Pending
from plainloop.state import CallState, State
from plainloop.web.views.figures import is_script, needs_a_person

LOOKUPS_SHOWN = 3
CHANGES_SHOWN = 20
MESSAGES_SHOWN = 40

_SPOKEN = ("goal", "history", "sent", "model", "summary")
_REPEATS = ("insists", "may_have_happened", "other_doubt", "once")


class Field(NamedTuple):
    """An argument, with what its schema says about it."""

    name: str
    value: Any
    description: str
    rules: Json  # those of the schema's keywords that a form can check


class Evidence(NamedTuple):
    changes: list[CallState]
    lookups: list[CallState]
    earlier_changes: int  # how many are left out


class Card(NamedTuple):
    """An open item; or, with none, a run that has escalated."""

    state: State  # of the top run
    item: Pending | None = None
    call: CallState | None = None
    description: str = ""
    fields: tuple[Field, ...] = ()
    causes: tuple[Cause, ...] = ()
    script: str = ""  # the one that made the call

    @property
    def key(self) -> str:
        """Name the card, differently each time that its run escalates."""
        if self.item:
            return f"ask-{self.state.id}/{self.item.id}"
        return f"stop-{self.state.id}/{self.state.seq}"

    def is_about(self, item_id: str | None, stop: int | None) -> bool:
        return self.item.id == item_id if self.item else self.state.seq == stop

    @property
    def is_stopped(self) -> bool:
        return needs_a_person(self.state.ended)

    @property
    def is_for_staff(self) -> bool:
        if not self.item:
            return True
        return self.item.approver == "staff" and self.item.kind in ("approval", "in_doubt")

    @property
    def may_repeat(self) -> bool:
        """Tell whether an approval could make an effect happen twice."""
        return any(cause.kind in _REPEATS for cause in self.causes)

    def conversation(self) -> list[Message]:
        conversation = self.state.conversation
        messages = [*conversation.messages, *conversation.held_back]
        spoken = [each for each in messages if each.source in _SPOKEN and each.role != "tool"]
        return [each for each in spoken if each.text.strip()][-MESSAGES_SHOWN:]

    def evidence(self) -> Evidence:
        changes, lookups = [], []
        for *_, call in self.state.walk():
            if call is self.call or not (call.started and call.ran):
                continue
            if call.started.effect in ("read", "managed"):
                lookups.append(call)
            elif call.write != "declined":
                changes.append(call)
        left_out = max(len(changes) - CHANGES_SHOWN, 0)
        return Evidence(changes[left_out:], lookups[-LOOKUPS_SHOWN:], left_out)


async def cards_of_run(journal: Journal, state: State) -> list[Card]:
    """List a run's cards. A sub-agent's items are among those of the run at the top."""
    if state.started.parent:
        return []
    items = await journal.pending(run_id=state.id) if state.has_items() else []
    cards = [card_for(state, item) for item in items]
    return [*cards, Card(state)] if needs_a_person(state.ended) else cards


def card_for(top: State, item: Pending) -> Card:
    *path, item_id = item.id.split("/")
    state: State | None = top
    for call_id in path:
        state = state.calls[call_id].child if state and call_id in state.calls else None
    call = state.calls.get(item_id.rsplit("@", 1)[0]) if state else None
    specs = state.conversation.setup.tools if state else ()
    spec = next((each for each in specs if (each.label or each.name) == item.name), None)
    if call and call.asked and call.asked.spec:
        spec = call.asked.spec
    schema = spec.schema if spec else {}
    causes = call.asked.causes if call and call.asked and item.kind == "approval" else ()
    return Card(
        state=top,
        item=item,
        call=call,
        description=spec.description if spec else "",
        fields=tuple(_field(name, value, schema) for name, value in item.arguments.items()),
        causes=causes,
        script=state.goal.text if state and state.goal and is_script(state) else "",
    )


def _field(name: str, value: Any, schema: Json) -> Field:
    own = _resolved(schema.get("properties", {}).get(name), schema)
    options = [_resolved(each, schema) for each in own.get("anyOf", ())] or [own]
    types: list[str] = []
    for option in options:
        kind = option.get("type", [])
        types += [kind] if isinstance(kind, str) else kind
    rules: Json = {"types": types}
    if len(not_null := [each for each in options if each.get("type") != "null"]) == 1:
        keywords = "enum minimum maximum exclusiveMinimum exclusiveMaximum minLength maxLength"
        rules |= {key: not_null[0][key] for key in keywords.split() if key in not_null[0]}
    return Field(name, value, str(own.get("description", "")), rules)


def _resolved(part: object, schema: Json) -> Json:
    if not isinstance(part, dict):
        return {}
    named = schema.get("$defs", {}).get(str(part.get("$ref")).rpartition("/")[2])
    return named | part if isinstance(named, dict) else part
