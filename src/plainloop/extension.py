"""Where a feature attaches to the loop without adding a branch to it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from plainloop.events import Noted
from plainloop.state import State
from plainloop.tools.tool import Tool

if TYPE_CHECKING:
    from plainloop.run import Run


class Extension:
    """It keeps no state of its own: whatever it must remember, it records as an event."""

    instructions: Mapping[str, str] = {}
    tools: tuple[Tool, ...] = ()

    async def before(self, run: "Run") -> None:
        """Each time that the loop is entered."""

    def refusal(self, state: State, tool: Tool) -> str | None:
        """Why the tool may not be called now."""
        return None

    def objection(self, state: State) -> Noted | None:
        """Why the model may not finish now."""
        return None

    async def after(self, run: "Run") -> None:
        """Once there is an answer. A failure here never costs the user that answer."""
