"""Judging a conversation by the state that it leaves behind."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from plainloop._util.aio import call_either
from plainloop._util.redaction import describe
from plainloop.errors import SetupError
from plainloop.evals.cases import Case
from plainloop.runs.config import Definition, members_of
from plainloop.tools import signature
from plainloop.tools.tool import Tool, tool
from plainloop.tools.toolset import Toolset


class StateCheck:
    """Lets some writes really run against throwaway deps, and checks those afterwards.

    Each function may be async.

    Args:
        make_deps: Takes the case, and makes new deps for one run of it.
        writes: The tools that really run, or their names. No other write does.
        check: Takes the deps and the case. It fails the case by returning False, a message or a
            list of messages, or by an `assert`.
        close: Takes the deps, once the run is over in any way.
    """

    def __init__(
        self,
        make_deps: Callable[[Case], Any],
        *,
        writes: Iterable[str | Callable[..., Any]],
        check: Callable[[Any, Case], Any],
        close: Callable[[Any], Any] | None = None,
    ) -> None:
        if not (callable(make_deps) and callable(check)) or isinstance(writes, str):
            raise SetupError("Write StateCheck(make_deps, writes=[...], check=a_function).")
        self.writes = frozenset(
            each if isinstance(each, str) else tool(each).name for each in writes
        )
        self._make_deps = make_deps
        self._check = check
        self._close = close

    async def make_deps(self, case: Case) -> Any:
        try:
            deps = await call_either(self._make_deps, case)
        except Exception as error:
            raise SetupError(f"make_deps fails for {case.name!r} with {describe(error)}") from error
        if deps is None:  # the agent's own would take their place
            raise SetupError("make_deps returned None: have it return the deps for the run.")
        return deps

    async def close(self, deps: Any) -> None:
        if self._close:
            await call_either(self._close, deps)

    async def failures(self, deps: Any, case: Case) -> list[str]:
        try:
            verdict = await call_either(self._check, deps, case)
        except AssertionError as error:
            verdict = str(error) or False
        except Exception as error:
            return [f"The state check failed with {describe(error)}"]
        if verdict is None or verdict is True:
            return []
        if verdict is False:
            return ["The state is wrong."]
        if not isinstance(verdict, str | list | tuple):
            return [f"The state check returned {verdict!r}: return True, False or messages."]
        messages = [verdict] if isinstance(verdict, str) else verdict
        return [f"The state is wrong: {message}" for message in messages if message]

    def check_team(self, team: Sequence[tuple[Definition, Toolset]]) -> None:
        """Refuse a named write that could reach anything but the throwaway deps."""
        owners = _owners_of_deps(team)
        for member, toolset in team:
            for name in sorted(self.writes & toolset.tools.keys()):
                if owner := owners.get(member):
                    raise SetupError(
                        f"{name} would run against the deps of {owner.name}, which are not made "
                        "anew for each run: let that agent inherit its deps, or leave the tool out."
                    )
                if not (callable(member.tools) or _takes_context(toolset.tools[name])):
                    raise SetupError(
                        f"{name} takes no Context, so it cannot reach the deps of a run, and would "
                        "change something real: have it work on context.deps, or leave it out."
                    )


def _owners_of_deps(team: Sequence[tuple[Definition, Toolset]]) -> dict[Definition, Definition]:
    """Find whose deps each member gets, where those are not the lead's."""
    toolsets = dict(team)
    owners = {member: member for member, _ in team[1:] if member.deps is not None}
    waiting = list(owners)
    while waiting:
        member = waiting.pop()
        for heir in members_of(toolsets[member]):
            if heir in toolsets and heir not in owners and heir is not team[0][0]:
                owners[heir] = owners[member]
                waiting.append(heir)
    return owners


def _takes_context(named: Tool) -> bool:
    return any(signature.is_context(named.fn, p) for p in signature.open_parameters(named.fn))
