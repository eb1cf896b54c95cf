"""What one run offers its model: instructions, tools and the answer's type."""

from collections.abc import Iterable, Mapping

from plainloop.errors import SetupError
from plainloop.events import Setup
from plainloop.messages import Message, ToolSpec, safe_name
from plainloop.tools.schema import Output
from plainloop.tools.tool import Tool


class Toolset:
    def __init__(
        self,
        instructions: Mapping[str, str] | None = None,
        tools: Iterable[Tool] = (),
        output: Output | None = None,
        *,
        parallel: bool = True,
    ) -> None:
        self.output = output
        self.tools: dict[str, Tool] = {}
        for tool in tools:
            # A user's tool may take the name of a built-in one.
            if tool.name in self.tools and not tool.builtin:
                raise SetupError(
                    f"Two tools are named {tool.name!r}: rename one with tool(name=...)."
                )
            self.tools.setdefault(tool.name, tool)
        self._own_names = {name: name for name in self.tools if name == safe_name(name)}
        specs = tuple(map(self._spec, self.tools.values()))
        schema = output.schema if output else None
        self.setup = Setup(dict(instructions or {}), specs, schema, parallel=parallel)

    def plus(self, *tools: Tool) -> "Toolset":
        """Make a toolset that has these tools too, at the end of the list."""
        listed = [*self.tools.values(), *tools]
        return Toolset(self.setup.instructions, listed, self.output, parallel=self.setup.parallel)

    def setup_with(self, history: Iterable[Message]) -> Setup:
        """Return the setup, with the system messages of a history among its instructions."""
        given = "\n\n".join(message.text for message in history if message.role == "system")
        if not given:
            return self.setup
        return self.setup.replace(instructions=self.setup.instructions | {"history": given})

    def own_name(self, name: str) -> str:
        """Return a tool's name as the user spelt it, from its name as the model knows it."""
        return self._own_names.get(name, name)

    def _spec(self, tool: Tool) -> ToolSpec:
        name, number = safe_name(tool.name), 1
        while self._own_names.setdefault(name, tool.name) != tool.name:
            number += 1
            name = f"{safe_name(tool.name)[:58]}_{number}"
        if name == tool.name:
            return ToolSpec(name, tool.description, tool.schema, builtin=tool.builtin)
        # A Chinese name has nothing left in the safe alphabet, so the description carries it.
        named = tool.description if tool.name.isascii() else f"{tool.name}: {tool.description}"
        return ToolSpec(name, named, tool.schema, tool.name)
