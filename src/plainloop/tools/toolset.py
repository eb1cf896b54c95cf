"""What one run offers its model: instructions, tools and the answer's type."""

from collections.abc import Iterable, Mapping
from typing import Any

from plainloop.errors import SetupError
from plainloop.events import Setup
from plainloop.messages import Call, Message, ToolSpec, parsed, safe_name
from plainloop.tools.schema import Output
from plainloop.tools.tool import Marks, Tool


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
        self.tools: dict[str, Tool] = {}  # all that may be called
        self.listed: dict[str, Tool] = {}  # those that the prompt describes
        self.extensions: tuple[Any, ...] = ()  # those that the tools bring
        for tool in tools:
            if tool.builtin and tool.name in self.tools:  # a user's tool may take its name
                continue
            if tool.name in self.listed:
                raise _name_clash(tool)
            self.listed[tool.name] = tool
            self._add(tool)
        self._own_names = {name: name for name in self.tools if name == safe_name(name)}
        specs = tuple(map(self._spec, self.listed.values()))
        schema = output.schema if output else None
        self.setup = Setup(dict(instructions or {}), specs, schema, parallel=parallel)

    def plus(self, *tools: Tool) -> "Toolset":
        """Make a toolset that has these tools too, at the end of the list."""
        listed = [*self.listed.values(), *tools]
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

    def resolve(self, call: Call) -> Call:
        """Turn a call as the model made it into the call of the tool that is meant."""
        name = self.own_name(call.name)
        if name != call.name:
            call = call.replace(name=name)
        tool = self.tools.get(name)
        if not (tool and tool.dispatches) or call.via:
            return call
        meant, arguments = call.arguments.get("name"), call.arguments.get("arguments", {})
        if isinstance(meant, str) and call.arguments.keys() <= {"name", "arguments"}:
            if isinstance(arguments, dict):
                return Call(meant, arguments, call.id, via=name)
            if isinstance(arguments, str):
                return parsed(Call(meant, id=call.id, unparsed=arguments)).replace(via=name)
        return call  # the gate refuses it

    def may_call(self, caller: str, name: str) -> bool:
        """Tell whether a call of one tool, such as a script, can have made calls of another."""
        reached = self.tools[caller].reaches if caller in self.tools else ()
        return any(each.name == name or self.may_call(each.name, name) for each in reached)

    def _add(self, tool: Tool) -> None:
        known = self.tools.setdefault(tool.name, tool)
        if known is not tool and not _are_alike(known, tool):
            raise _name_clash(tool)
        for extension in tool.extensions:
            if extension not in self.extensions:
                self.extensions += (extension,)
        for each in tool.reaches:
            self._add(each)

    def _spec(self, tool: Tool) -> ToolSpec:
        name, number = safe_name(tool.name), 1
        while self._own_names.setdefault(name, tool.name) != tool.name:
            number += 1
            name = f"{safe_name(tool.name)[:58]}_{number}"
        if name == tool.name:
            general = bool(tool.reaches) or not tool.is_action
            return ToolSpec(
                name, tool.description, tool.schema, builtin=tool.builtin, general=general
            )
        # A Chinese name has nothing left in the safe alphabet, so the description carries it.
        named = tool.description if tool.name.isascii() else f"{tool.name}: {tool.description}"
        return ToolSpec(name, named, tool.schema, tool.name)


def _are_alike(one: Tool, other: Tool) -> bool:
    """Tell whether one function is offered in two ways, such as listed and to scripts."""
    compared = ("fn", "reaches", *Marks.__annotations__)
    return all(getattr(one, name) == getattr(other, name) for name in compared)


def _name_clash(tool: Tool) -> SetupError:
    return SetupError(f"Two tools are named {tool.name!r}: rename one with tool(name=...).")
