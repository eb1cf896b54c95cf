"""What one run has to work with: instructions, tools and the rules for using them."""

from collections.abc import Iterable, Sequence

from plainloop._util.text import encodable
from plainloop.errors import SetupError
from plainloop.events import Setup
from plainloop.extension import Extension
from plainloop.messages import Message, ToolSpec, safe_name
from plainloop.prompt import UNTRUSTED_HEADING, Instructions
from plainloop.tools.builtin import ESCALATE, READ_RESULT
from plainloop.tools.schema import Output
from plainloop.tools.tool import Tool


class Toolset:
    def __init__(
        self,
        instructions: str | Instructions = "",
        tools: Iterable[Tool] = (),
        output: Output | None = None,
        *,
        parallel: bool = True,
        extensions: Sequence[Extension] = (),
    ) -> None:
        self.output, self.extensions = output, extensions
        self.tools: dict[str, Tool] = {}
        for tool in [*tools, *(tool for extension in extensions for tool in extension.tools)]:
            if tool.name in self.tools:
                raise SetupError(
                    f"Two tools are named {tool.name!r}: rename one with tool(name=...)."
                )
            self.tools[tool.name] = tool
        # Listed from the first step, since adding a tool later would change the prompt's prefix.
        for builtin in (ESCALATE, READ_RESULT) if self.tools else (ESCALATE,):
            self.tools.setdefault(builtin.name, builtin)

        self.members = [tool.agent for tool in self.tools.values() if tool.agent]
        self._own_names = {name: name for name in self.tools if name == safe_name(name)}
        if isinstance(instructions, str):
            instructions = Instructions(encodable(instructions)) if instructions else Instructions()
        if not isinstance(instructions, Instructions):
            raise SetupError(f"instructions must be text or Instructions, not {instructions!r}.")
        schema = output.schema if output else None
        specs = tuple(map(self._spec, self.tools.values()))
        parts = instructions.parts(schema)
        for extension in extensions:
            parts |= extension.instructions
        self.setup = Setup(parts, specs, schema, parallel)

    def setup_with(self, history: Iterable[Message]) -> Setup:
        """The setup, with the system messages of a caller's history among its instructions."""
        given = "\n\n".join(message.text for message in history if message.role == "system")
        if not given:
            return self.setup
        return self.setup.replace(instructions=self.setup.instructions | {"history": given})

    def own_name(self, name: str) -> str:
        """A tool's name as the user spelt it, from its name as the model knows it."""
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


def holds_untrusted(history: Sequence[Message], toolset: Toolset) -> bool:
    """The result of a tool that this agent does not know could have come from anywhere."""
    tools = (
        toolset.tools.get(toolset.own_name(c.name)) for message in history for c in message.calls
    )
    marked = any(UNTRUSTED_HEADING in message.text[:200] for message in history)
    return marked or any(map(_may_bring_untrusted, tools))


def _may_bring_untrusted(tool: Tool | None) -> bool:
    if tool and tool.agent:
        toolset = tool.agent.fixed_toolset
        if toolset is None or any(map(_may_bring_untrusted, toolset.tools.values())):
            return True
    return tool is None or tool.untrusted
