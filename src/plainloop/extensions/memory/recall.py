"""The facts in a prompt: new ones go in, and those that the memory has since lost come out."""

from plainloop.events import Note, Recalled, SetAside
from plainloop.prompt import Conversation
from plainloop.protocols import Fact, FactMemory

SOURCE = "memory"
REMOVED = "[Facts that were remembered here have since been forgotten or replaced.]"


def facts_told(conversation: Conversation) -> dict[int, list[str]]:
    """List the facts that the prompt holds, by the position of their message."""
    told = {}
    for entry in conversation.entries:
        if entry.message.source == SOURCE:
            _heading, *lines = entry.message.text.splitlines()
            if lines:
                told[entry.position] = [line.removeprefix("- ") for line in lines]
    return told


def not_yet_told(facts: list[Fact], told: dict[int, list[str]]) -> tuple[Note, ...]:
    """Leave out the facts that an earlier turn has put in the prompt."""
    known = {text for texts in told.values() for text in texts}
    new = [fact for fact in facts if " ".join(fact.text.split()) not in known]
    return tuple(Note(fact.text, fact.key, fact.id) for fact in new)


async def find_forgotten(
    memory: FactMemory, user: str | None, told: dict[int, list[str]]
) -> tuple[tuple[int, int], ...]:
    """Find the position and the line of each fact that the memory no longer has."""
    if not told:
        return ()
    known = set(await memory.aknown([text for each in told.values() for text in each], user=user))
    return tuple(
        (position, line)
        for position, texts in told.items()
        for line, text in enumerate(texts)
        if text not in known
    )


def corrections(recalled: Recalled, told: dict[int, list[str]]) -> list[SetAside]:
    """Rewrite each message that holds a forgotten fact, with the facts that are still true."""
    forgotten = set(recalled.forgotten)
    events = []
    for position, texts in told.items():
        kept = [Note(text) for line, text in enumerate(texts) if (position, line) not in forgotten]
        if len(kept) < len(texts):
            events.append(SetAside((position,), Recalled(tuple(kept)).message().text or REMOVED))
    return events
