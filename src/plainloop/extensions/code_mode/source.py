"""`CodeMode`: the model writes a script that calls tools. The script is a child run."""

import importlib.util
import math
from typing import Annotated, Any

from plainloop.errors import SetupError, missing_extra
from plainloop.events import CallFinished, Goal
from plainloop.execute import ManagedTool
from plainloop.extensions.code_mode.report import report
from plainloop.extensions.code_mode.sandbox import ScriptLimits
from plainloop.extensions.code_mode.script import Script, outcome_of
from plainloop.extensions.code_mode.signatures import python_names, signature
from plainloop.extensions.subagents import Delegate
from plainloop.extensions.wrapping import Wrapper
from plainloop.journal import open_journal
from plainloop.messages import Call, Message
from plainloop.run import Run, RunConfig
from plainloop.runs.config import Definition, Tools
from plainloop.state import CallState
from plainloop.tools.tool import Tool
from plainloop.tools.toolset import Toolset

DESCRIPTION = """\
Run a few lines of Python that call the functions below. Use it whenever you need one of them, and \
do the whole job in one script.
- You see only what the script prints and the value of its last line. Keep that small.
- A call that fails or is refused raises RuntimeError. What ran before it stays done.
- Nothing is kept between scripts. There are no files and no network.
- `await asyncio.gather(...)` makes several calls at once. The only other modules are \
collections, csv, dataclasses, datetime, decimal, itertools, json, math, random, re, statistics \
and time. Not supported: yield, del, @property, exception classes of your own, and \
return_exceptions.

These functions exist already:
"""
# It comes last, since a small model otherwise writes a whole program with functions of its own.
EXAMPLE = """

Start at once with the first call, as in this whole script for another job:
names = await list_names()
users = [await get_user(name) for name in names]
print([user["name"] for user in users if user["age"] > 30])"""


class CodeMode(Wrapper):
    """Tools that the model calls from a Python script, which it gives to `run_code`.

    Args:
        tools: Whatever an agent's `tools` may list.
        max_seconds: Of computing, for one script. The time that its calls take does not count.
        max_memory: In bytes.
        max_calls: Of tools, by one script.
    """

    def __init__(
        self,
        tools: Tools,
        *,
        max_seconds: float = 10,
        max_memory: int = 256_000_000,
        max_calls: int = 1000,
    ) -> None:
        super().__init__(tools)
        given = {"max_seconds": max_seconds, "max_memory": max_memory, "max_calls": max_calls}
        for name, limit in given.items():
            if not (isinstance(limit, int | float) and 0 < limit < math.inf):
                raise SetupError(f"{name} must be a number above 0, not {limit!r}.")
        self._limits = ScriptLimits(max_seconds, int(max_memory), int(max_calls))

    def wrap(self, tools: list[Tool]) -> list[Tool]:
        if not importlib.util.find_spec("pydantic_monty"):
            raise missing_extra("code", "CodeMode")
        for_scripts = list(filter(_suits_a_script, tools))
        others = [each for each in tools if not _suits_a_script(each)]
        return [RunCode(for_scripts, self._limits), *others]


def _suits_a_script(tool: Tool) -> bool:
    """Leave to the model a tool that acts on its own run, such as a hand-off."""
    return isinstance(tool, Delegate) or not isinstance(tool, ManagedTool)


def _takes(
    run: Run, call: Call, code: Annotated[str, "A few statements that use the functions."]
) -> None:
    """Stand for the interface of `run_code`."""


class RunCode(Delegate):
    """A sub-agent whose goal is a script, and whose turns that script takes."""

    passes_on = (*Delegate.passes_on, "error")

    def __init__(self, tools: list[Tool], limits: ScriptLimits) -> None:
        reachable = list(filter(_suits_a_script, Toolset(tools=tools).tools.values()))
        self._functions = python_names(reachable)
        self._limits = limits
        names = {tool.name: name for name, tool in self._functions.items()}
        signatures = "\n\n".join(signature(names[tool.name], tool) for tool in tools)
        agent = Definition(
            name="run_code",
            description=DESCRIPTION + signatures + EXAMPLE,
            journal=open_journal(":memory:"),  # it works in its parent's
            needs_model=False,
            tools=list(tools),
        )
        super().__init__(agent)
        self.fn = _takes
        self.reaches = tools

    def briefing(self, run: Run, arguments: dict[str, Any]) -> tuple[Goal, tuple[Message, ...]]:
        return Goal(arguments["code"]), ()

    async def guarded(self, goal: Goal, config: RunConfig) -> Goal:
        return goal  # no model reads it, and the guards have seen it as a call

    async def work(
        self, run: Run, call: CallState, config: RunConfig, arguments: dict[str, Any]
    ) -> None:
        script = Script(self._functions, self._limits)
        config = config._replace(extensions=(script, *config.extensions))
        try:
            await super().work(run, call, config, arguments)
        finally:
            await script.aclose()

    def result(self, call: CallState, child: Run) -> CallFinished:
        state = child.state
        outcome = outcome_of(state)
        text, is_json = report(state, outcome)
        return CallFinished(
            call_id=call.call.id,
            name=self.name,
            text=text,
            status="failed" if outcome.error else "ok",
            is_json=is_json,
            untrusted=state.conversation.untrusted,
        )
