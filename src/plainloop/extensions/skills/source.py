"""`Skills`: names and descriptions in the prompt, and the rest of a skill when it is asked for."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from plainloop import compaction
from plainloop._util.aio import in_thread
from plainloop._util.text import measure, shorten
from plainloop.errors import SetupError, ToolError
from plainloop.events import Pinned
from plainloop.extensions.skills.folders import Skill, find_skills
from plainloop.extensions.wrapping import AlwaysListed
from plainloop.messages import Call, Media
from plainloop.run import Extension, Run
from plainloop.tools.tool import Tool

LOAD_SKILL = "load_skill"
SOURCE = "skill "  # and its name, as the source of a pin
MAX_PINNED_TOKENS = 25_000  # of all skills together, and at most a third of the window

# A history from elsewhere keeps no sources, so a pinned skill is known there by its tag.
_TAG = re.compile(r'<loaded_skill name="(.*)">\n')

INTRODUCTION = (
    "Skills are instructions for particular tasks. When a task fits one of these, call load_skill "
    "with its name before you begin, and follow it:"
)
DESCRIPTION = (
    "Load a skill's instructions. Use it before a task that the skill fits, and again with file "
    "for a file that they name. It fails if there is no such skill or file."
)


class Skills:
    """Skills in the Agent Skills format, for `Agent(tools=[...])`. They are read as a run starts.

    Args:
        folders: Each is a skill, with its SKILL.md, or holds skills.
    """

    def __init__(self, *folders: str | os.PathLike[str]) -> None:
        if not (folders and all(isinstance(each, str | os.PathLike) for each in folders)):
            raise SetupError('Skills takes one or more folders, as in Skills(".agents/skills").')
        self.instructions: dict[str, str] = {}  # it is filled when the tools are listed
        self._folders = [Path(each).expanduser().absolute() for each in folders]
        self._built: tuple[dict[str, Skill], list[Tool]] = {}, []

    async def list_tools(self) -> Sequence[Tool]:
        skills = await in_thread(find_skills, self._folders)
        if skills != self._built[0]:
            self._built = skills, [_loader(skills)] if skills else []
        lines = [f"- {skill.name}: {skill.description}" for skill in skills.values()]
        self.instructions = {"skills": "\n".join([INTRODUCTION, *lines])} if skills else {}
        return self._built[1]

    async def aclose(self) -> None:
        """Do nothing, since no file stays open."""


def _loader(skills: dict[str, Skill]) -> Tool:
    def load_skill(
        name: Annotated[str, "The skill's name."],
        file: Annotated[str | None, "A path inside the skill. Omit it at first."] = None,
    ) -> str | Media:
        skill = skills.get(name)
        if skill is None:
            raise ToolError(f"There is no skill {name[:80]!r}. Use one of: {', '.join(skills)}.")
        return skill.read(file) if file and _is_another_file(file) else skill.instructions()

    loader = AlwaysListed(LOAD_SKILL, DESCRIPTION, None, load_skill).marked(read_only=True)
    loader.is_action = False
    loader.extensions = (_KEEPING,)
    return loader


def _is_another_file(file: object) -> bool:
    return file not in (None, "", "SKILL.md", "./SKILL.md")


class _Keeping(Extension[None]):
    """Pins the skills that a conversation has loaded, in this turn or an earlier one."""

    async def before(self, run: Run) -> None:
        _pin_loaded(run)

    async def take_turn(self, run: Run) -> bool:
        if any(each.call.name == LOAD_SKILL for each in run.state.turn_calls):
            _pin_loaded(run)
        return False


_KEEPING = _Keeping()


def _pin_loaded(run: Run) -> None:
    """Pin the latest skills, for as many as there is room."""
    conversation = run.state.conversation
    loaded: dict[str, str] = {}
    for source, text in _loaded(run):
        loaded.pop(source, None)
        loaded[source] = text
    room = MAX_PINNED_TOKENS
    if conversation.window:
        room = min(room, conversation.window // 3)
    kept = []
    for source, text in reversed(loaded.items()):
        room -= measure(text).tokens
        kept.append(Pinned(source=source, text=text if room >= 0 else "", in_summary=False))
    for pin in reversed(kept):
        old = conversation.pins.get(pin.source)
        if pin.text != (old.text if old else ""):
            run.record(pin)


def _loaded(run: Run) -> Iterator[tuple[str, str]]:
    """Yield each skill that the prompt shows or has shown, oldest first, as a source and a text."""
    conversation = run.state.conversation
    limit = compaction.result_limit(conversation)
    asked: dict[str, Call] = {}
    for message in [*conversation.pins.values(), *conversation.messages]:
        asked |= {call.id: run.toolset.resolve(call) for call in message.calls}
        call = asked.get(message.call_id)
        if message.source.startswith(SOURCE):
            yield message.source, message.text
        elif message.source == "history" and message.role == "user":
            if tag := _TAG.match(message.text):
                yield SOURCE + tag[1], message.text
        elif call and call.name == LOAD_SKILL and message.ok:
            if _is_another_file(call.arguments.get("file")):
                continue
            name = call.arguments.get("name")
            body = shorten(conversation.results[call.id], limit, call.id)
            yield f"{SOURCE}{name}", f'<loaded_skill name="{name}">\n{body}\n</loaded_skill>'
