"""The checklist before shipping. Each line probes this agent; no tool runs and nothing is paid."""

import copy
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from plainloop._util.aio import blocking, resolved
from plainloop._util.text import measure, one_line
from plainloop.agent import Agent
from plainloop.budget import Limits
from plainloop.errors import PlainloopError, SetupError, Stop, ToolError
from plainloop.evals import wording
from plainloop.evals.cases import Case, RecallCase
from plainloop.evals.files import Cases, File, read_cases
from plainloop.evals.isolation import Rehearsal, team_of, unlogged
from plainloop.extensions.memory import Remembering
from plainloop.extensions.memory.extraction import MAX_FACT_TOKENS
from plainloop.extensions.subagents import Delegate
from plainloop.flow import Flow
from plainloop.guards import GuardFunction, Guards, as_guards
from plainloop.journal import is_in_memory
from plainloop.messages import Call, Reply, Value
from plainloop.models.model import Model
from plainloop.run import Run, ValidatedCall
from plainloop.runs.config import Definition, Host, members_of, with_fallbacks
from plainloop.runs.result import Result
from plainloop.runs.start import RunOptions, start_run
from plainloop.state import State
from plainloop.testing import Line, ScriptedModel
from plainloop.tools.context import Context
from plainloop.tools.tool import Tool
from plainloop.tools.toolset import Toolset

MAX_STEPS = 1000
MAX_MEMORY_TOKENS = 4000
MAX_SCHEMA_TOKENS = 8000  # of the tools that every request describes
_LOG = re.compile(
    r"(?im)^\W{0,2}(user|assistant|tool|human|ai|用户|助手)\s*[:：]|^[{\[]\s*[\"{]"
    r"|^\[?\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d|Traceback \(most recent"
)


class Check(Value, frozen=True, omit_defaults=False):
    name: str
    passed: bool
    fixes: list[str]
    note: str = ""

    def __str__(self) -> str:
        lines = [f"{'ok  ' if self.passed else 'FAIL'}  {self.name}"]
        lines += [f"Fix: {fix}" for fix in self.fixes] + self.note.splitlines()
        return "\n        ".join(lines)


def _line(name: str, fixes: Iterable[str], note: str = "") -> Check:
    fixes = list(dict.fromkeys(fixes))
    return Check(name, not fixes, fixes, note)


def cases_beside(app: File) -> list[Path]:
    """Find the cases of support.py: support.cases.*, or else cases.*."""
    for stem in (f"{Path(app).stem}.cases", "cases"):
        files = [Path(app).with_name(f"{stem}.{end}") for end in ("jsonl", "yaml", "yml", "csv")]
        if found := [file for file in files if file.is_file()]:
            return found
    return []


async def acheck(agent: Agent, *cases: Cases) -> list[Check]:
    """Probe an agent and its team. `cases` are its eval and recall cases, or their files."""
    listed, broken = list[Case | RecallCase](), []
    for each in cases:
        try:
            listed += read_cases(each)
        except SetupError as error:
            broken.append(str(error))
    runs = [case for case in listed if isinstance(case, Case)]
    sample = next((case for case in runs if case.first_goal), Case())  # a guard lets it through
    team = await team_of(agent, sample.user, sample.metadata)
    add = (
        "Write cases in APP.cases.yaml beside APP.py, or make some with `plainloop export --cases`."
    )
    with unlogged():
        return [
            *_wording(team),
            *await _survival(team, sample),
            *await _ceilings(team, sample),
            *_marks(team),
            _once(team),
            _schema_size(team),
            *await _memory(team, len(listed) - len(runs)),
            _line("there are eval cases", broken or ([] if runs else [add])),
            _line("the journal is on disk", _journal(agent)),
        ]


check = blocking(acheck)

Team = list[tuple[Definition, Toolset]]


def _shown(agent: Definition, toolset: Toolset) -> list[Tool]:
    """List the user's tools that a model reads about. In a flow it sees only the @tool nodes."""
    if isinstance(agent, Flow):
        return list(dict.fromkeys(n.do for n in agent.graph.nodes.values() if type(n.do) is Tool))
    return [t for t in toolset.tools.values() if t.effect != "managed" or isinstance(t, Delegate)]


def _wording(team: Team) -> Iterator[Check]:
    described, explained, formatted = [], [], []
    for tool in (tool for member in team for tool in _shown(*member)):
        if isinstance(tool, Delegate):
            if not tool.agent.description:
                described.append(f"Give the agent {tool.name} a description= of what to ask it.")
        elif not getattr(tool.fn, "__module__", "").startswith("plainloop.mcp"):  # not ours to word
            if lacking := wording.lacking(tool):
                described.append(f"In the description of {tool.name}, say {' and '.join(lacking)}.")
            for name, schema in wording.parameters(tool).items():
                if not wording.is_described(schema):
                    explained.append(f"Describe {name} under Args: in {tool.name}'s docstring.")
                if wanted := wording.lacks_format(tool, name, schema):
                    formatted.append(f"In the description of {tool.name}'s {name}, give {wanted}.")
    yield _line("descriptions say what a tool does, when to use it and how it fails", described)
    yield _line("parameters are described", explained)
    yield _line("dates and units have a format", formatted)


class _NoTools(Rehearsal):
    async def invoke(self, run: Run, call: ValidatedCall, context: Callable[[], Context]) -> Any:
        raise ToolError("No tool runs in a check.")


async def _probe(
    agent: Definition, sample: Case, tools: Iterable[Tool], model: ScriptedModel, **options: Any
) -> State:
    """Do a scripted run with these tools, and with the agent's name and deps."""
    probe = Agent(model, tools=tools, name=agent.name, deps=agent.deps, store=":memory:", **options)
    goal = sample.first_goal or "Help me with this."
    run_options = RunOptions(user=sample.user, metadata=sample.metadata)
    return await start_run(probe, goal, Host(_NoTools()), run_options)


async def _survival(team: Team, sample: Case) -> list[Check]:
    async def attempt(agent: Definition, tools: list[Tool], call: Call) -> list[str]:
        guard = agent.guard or lead.guard
        model = ScriptedModel([Reply(calls=(call,)), "Sorry."])
        holder = agent if agent.deps is not None else lead
        stops: list[Stop] = []
        state = await _probe(holder, sample, tools, model, guard=_watched(guard, stops))
        ended, made = state.ended, next(iter(state.calls.values()), None)
        assert ended
        # A guard may stop such a run on purpose, but it must not break.
        if ended.reason and not stops:
            return [f"Make {agent.name} cope with a bad call of {call.name}. {ended.detail}"]
        taken = made and (made.started or made.asked)
        return [f"Give {call.name}'s parameters types: it would run on anything."] if taken else []

    malformed, unknown = [], []
    lead = team[0][0]
    for member, toolset in team:
        unknown += await attempt(member, [], Call("no_such_tool"))
        for tool in (tool for tool in _shown(member, toolset) if tool.effect != "managed"):
            malformed += await attempt(member, [tool], Call(tool.name, unparsed='{"cut": "of'))
            wrong: dict[str, Any] = {
                name: [[]] if schema.get("type") == "object" else {"wrong": []}
                for name, schema in wording.parameters(tool).items()
            }
            if wrong:
                malformed += await attempt(member, [tool], Call(tool.name, wrong))
    return [
        _line("malformed arguments are survived", malformed),
        _line("an unknown tool name is survived", unknown),
    ]


def _watched(guards: Guards | None, stops: list[Stop]) -> Guards | None:
    """Wrap guards, so that each Stop that one of them raises is noted in the list."""

    def watched(function: GuardFunction) -> GuardFunction:
        async def guard(event: Any, context: Context) -> Any:
            try:
                return await resolved(function(event, context))
            except Stop as stop:
                stops.append(stop)
                raise

        return guard

    if guards is None:
        return None
    return {kind: watched(each.function) for each in as_guards(guards) for kind in each.kinds}


async def _ceilings(team: Team, sample: Case) -> list[Check]:
    agent = team[0][0]
    budget = agent.budget

    async def run_away(price: tuple[float, float], limits: Limits) -> Result:
        calls: Iterable[Line] = (Call("probe", {"part": n}) for n in itertools.count())
        tools = [Tool("probe", "", None, lambda part: part).marked(read_only=True)]
        return Result(
            await _probe(agent, sample, tools, ScriptedModel(calls, price=price), **limits)
        )

    steps = min(budget.max_steps, MAX_STEPS)
    stopped = await run_away((0, 0), {"max_steps": steps, "max_tokens": 10**12})
    stepping = (
        [] if 0 < stopped.steps == budget.max_steps else [f"Set max_steps from 1 to {MAX_STEPS}."]
    )
    paying, notes = [], []
    for model in _models(team):
        try:
            info = await _with_any_key(model).prepare()
        except PlainloopError as error:
            paying.append(str(error))
            continue
        if not info.rates:
            paying.append(f"Give {info.name} its price: Model(..., price=(input, output)).")
            continue
        price, cents = (info.rates[0].input, info.rates[0].output), budget.max_cost_cents
        spent = await run_away(price, {"max_cost_cents": cents, "max_steps": min(steps, 20)})
        if spent.reason == "cost" and not spent.steps:
            paying.append(f"Raise max_cost_cents: {cents:g} pays for no request to {info.name}.")
    if not team[0][0].model:
        notes.append("The app names no model. Check again with the --model that you will ship.")
    shown = await run_away((0, 0), {"max_steps": min(steps, 2)})
    silent = [] if shown.outcome == "escalated" and shown.steps else ["Let the agent take a step."]
    return [
        _line("the step ceiling holds", stepping, f"A runaway model got {stopped.steps} steps."),
        _line("the money ceiling can be enforced", paying, "".join(notes)),
        _line("an escalation has a summary, like this one", silent, shown.summary),
    ]


def _models(team: Team) -> list[Any]:
    """List the models that can cost money. The embedded one is free, and slow to load."""
    models = dict.fromkeys(each for member, _ in team for each in with_fallbacks(member.model))
    return [model for model in models if not (isinstance(model, Model) and model.embedded)]


def _with_any_key(model: Any) -> Any:
    """Give a model a stand-in key, since its price is known without a real one."""
    if isinstance(model, Model) and not (model.api_key or "@" in (model.base_url or "")):
        model = copy.copy(model)
        model.api_key = "none"
    return model


def _marks(team: Team) -> Iterator[Check]:
    ungated, trusted, excused = [], [], []
    gated = {member for member, _ in team if member.approve_writes}
    for member, toolset in team:
        gated |= set(members_of(toolset)) if member in gated else set()
        for tool in (tool for tool in toolset.tools.values() if tool.effect != "managed"):
            if wording.looks_like_a_write(tool) and not tool.requires_approval:
                if tool.read_only:
                    ungated.append(f"{tool.name} looks like a write: take read_only=True off it.")
                elif member not in gated and wording.only_keeps_a_note(tool):
                    excused.append(f"{tool.name} has none, but only keeps a note.")
                elif member not in gated:
                    marks = "requires_approval=True, or read_only=True if it changes nothing"
                    ungated.append(f"Mark {tool.name} {marks}.")
            if wording.brings_outside_text(tool) and not tool.untrusted:
                trusted.append(f"Mark {tool.name} untrusted=True: outsiders write what it returns.")
    yield _line("tools that look like writes have a gate", ungated, "\n".join(excused))
    yield _line("tools that bring outside text are marked untrusted", trusted)


def _once(team: Team) -> Check:
    fixes, notes = [], []
    for tool in (tool for _, toolset in team for tool in toolset.tools.values()):
        if tool.effect == "managed" or not wording.moves_money(tool):
            continue
        name = wording.naming_parameter(tool)
        if tool.once is False:
            notes.append(f"{tool.name} has once=False, so nothing holds a repeat back.")
        elif tool.once is True and name:
            fixes.append(
                f'Mark {tool.name} once=["{name}"], or with whichever parameters name the '
                "payment: then no other run or user can make it again unasked."
            )
        elif tool.once is True:
            fixes.append(f"Give {tool.name} a parameter that names the payment, for once=[...].")
    return _line("tools that move money name their effect", fixes, "\n".join(dict.fromkeys(notes)))


def _schema_size(team: Team) -> Check:
    fixes = []
    for member, toolset in team:
        specs = toolset.setup.tools
        tokens = measure(msgspec.json.encode(specs).decode()).tokens
        if tokens > MAX_SCHEMA_TOKENS and member.needs_model:
            fixes.append(
                f"Put the rarely used tools of {member.name} in ToolSearch([...]): its "
                f"{len(specs)} schemas add about {tokens:,} tokens to every request, and the "
                f"limit is {MAX_SCHEMA_TOKENS:,}."
            )
    return _line("the tools' schemas are small enough to send", fixes)


async def _memory(team: Team, recall_cases: int) -> list[Check]:
    memories = [
        each.memory
        for member, _ in team
        for each in member.extensions
        if isinstance(each, Remembering)
    ]
    uncapped, logs, untested = [], [], []
    for memory in memories:
        if memory.max_tokens > MAX_MEMORY_TOKENS:
            uncapped.append(f"Give the memory max_tokens={MAX_MEMORY_TOKENS} or less.")
        if not memory.can_list:  # one of the user's own cannot be listed or copied
            continue
        for user in [None, *(await memory.ausers())[:100]]:
            logs += [
                f"Forget {fact.id} and store short facts: it reads {one_line(fact.text, 40)!r}."
                for fact in await memory.afacts(user=user, limit=1000)
                if measure(fact.text).tokens > MAX_FACT_TOKENS or _LOG.search(fact.text)
            ]
        if not recall_cases:
            untested.append(
                'Add a case such as {"facts": [...], "query": "...", "expected": [...]}.'
            )
    return [
        _line("memory is capped", uncapped, "" if memories else "The agent has no memory."),
        _line("memory holds facts rather than logs", logs[:5]),
        _line("memory has recall cases", untested),
    ]


def _journal(agent: Agent) -> Iterator[str]:
    if is_in_memory(agent.journal):
        yield 'Give store= a path: with ":memory:", a restart loses every run.'
