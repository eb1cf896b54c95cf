"""The commands that read and prune the store: runs, pending, show and delete."""

import argparse
import itertools
import re
from datetime import datetime, timedelta
from typing import Any, get_args

from plainloop._util.aio import block_on
from plainloop._util.text import one_line
from plainloop.agent import Agent
from plainloop.cli.options import Commands, add_command, json_object, warn_of_missing_store
from plainloop.cli.terminal import out, out_either, out_json
from plainloop.errors import SetupError
from plainloop.events import Approver, Event, ItemKind, Replied
from plainloop.protocols import Pending
from plainloop.runs.load import unknown_run
from plainloop.runs.service import delete_runs
from plainloop.runs.trace import lines_for, requests_of

_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def add_commands(commands: Commands) -> None:
    add = add_command(commands, runs).add_argument
    add("--outcome", choices=["done", "pending", "escalated", "running"])
    for name in ("--agent", "--user", "--thread"):
        add(name)
    add("--limit", type=_count, default=50, help="the newest this many (default: 50)")
    add("--metadata", metavar="JSON", help="only runs with these keys and values")

    add = add_command(commands, pending).add_argument
    add("--kind", choices=get_args(ItemKind))
    add("--approver", choices=get_args(Approver))
    for name in ("--agent", "--user", "--thread"):
        add(name)
    add("--run", dest="run_id", metavar="RUN")
    add("--tool", dest="name", metavar="NAME")
    add("--metadata", metavar="JSON", help="only of runs with these keys and values")
    add("--older-than", type=_age, metavar="AGE", help="such as 30m, 12h or 2d")
    add("--limit", type=_count, help="the oldest this many (default: all)")

    add = add_command(commands, show).add_argument
    add("run", metavar="RUN")
    add("--context", type=int, metavar="STEP", help="print what was sent on this step, from 1")

    add = add_command(commands, delete).add_argument
    add("runs", metavar="RUN", nargs="*")
    add("--user", help="all of this user's runs and facts")
    add("--older-than", type=_age, metavar="AGE", help="such as 30d, 12h or 4w")


def runs(args: argparse.Namespace) -> int:
    """List runs, newest first."""
    filters = _filters(args, "outcome", "agent", "user", "thread", "limit")
    warn_of_missing_store(args.store)
    with Agent(store=args.store) as agent:
        records = agent.runs(**filters)
    if args.json:
        out_json(records)
        return 0
    out(f"{'RUN':16}  {'STARTED':16}  {'OUTCOME':23} STEPS   CENTS  GOAL")
    for run in records:
        started = f"{datetime.fromtimestamp(run.started):%Y-%m-%d %H:%M}"
        outcome = f"{run.outcome} ({run.reason})" if run.reason else run.outcome
        cost = "?" if run.cost_cents is None else f"{run.cost_cents:.2f}"
        out(f"{run.id}  {started}  {outcome:23} {run.steps:5} {cost:>7}  {one_line(run.goal, 60)}")
    return 0


def pending(args: argparse.Namespace) -> int:
    """List what waits for a person, an event or a time, oldest first."""
    names = "kind", "approver", "agent", "user", "thread", "run_id", "name", "older_than", "limit"
    warn_of_missing_store(args.store)
    with Agent(store=args.store) as agent:
        items = agent.pending(**_filters(args, *names))
    out_either(args.json, items, "\n\n".join(map(_describe, items)) or "Nothing is waiting.")
    return 0


def _filters(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    metadata = json_object("--metadata", args.metadata) if args.metadata else None
    return {name: getattr(args, name) for name in names} | {"metadata": metadata}


def _describe(item: Pending) -> str:
    """Put an item into lines. Each text is kept to one, so that it cannot pose as another item."""
    kind = f"approval by {item.approver}" if item.kind == "approval" else item.kind
    since = f"{datetime.fromtimestamp(item.since):%Y-%m-%d %H:%M}"
    user = f"  user {item.user}" if item.user else ""
    lines = [
        f"{item.run_id} {item.id}  {kind}  since {since}{user}",
        str(item),
        one_line(item.why, 500),
        *(f"Said since: {one_line(message, 200)}" for message in item.later_messages),
    ]
    return "\n  ".join(lines)


def show(args: argparse.Namespace) -> int:
    """Show a run step by step, or the context that was sent on one step."""
    with Agent(store=args.store) as agent:
        if args.context is not None:
            return _show_context(agent, args)
        result, events = agent.result(args.run), agent.events(args.run)
    if args.json:
        out_json(result.to_dict() | {"events": events})
        return 0
    step = 0
    for before, event in itertools.pairwise(events):
        step += isinstance(event, Replied) and not getattr(before, "aside", None)
        for line in _heading(event, step, before) + lines_for(event):
            out(line)
    out(f"\n{result.summary}")
    return 0


def _heading(event: Event, step: int, before: Event) -> list[str]:
    if not isinstance(event, Replied):
        return []
    aside, usage = getattr(before, "aside", None), event.usage
    cost = "price unknown" if event.cost_cents is None else f"{event.cost_cents:.3f} cents"
    figures = f"{usage.input_tokens} in, {usage.output_tokens} out, {cost}, {event.seconds:.2f} s"
    return [
        f"{aside.purpose if aside else f'step {step}'} ({figures})",
        *filter(None, [event.text]),
    ]


def _show_context(agent: Agent, args: argparse.Namespace) -> int:
    pieces, steps = None, 0
    for sent in block_on(requests_of(agent.journal, args.run)):
        steps = sent.step
        if sent.step == args.context and not sent.intent.aside:  # the last attempt is the one
            pieces = sent.pieces()
    if pieces is None:
        raise SetupError(f"Run {args.run} has no step {args.context}: choose from 1 to {steps}.")
    if args.json:
        fields = "source", "role", "tokens", "text"
        out_json([{name: getattr(piece, name) for name in fields} for piece in pieces])
        return 0
    for piece in pieces:
        out(f"--- {piece.source} ({piece.role}, about {piece.tokens} tokens)\n{piece.text}")
    out(f"--- in all, about {sum(piece.tokens for piece in pieces)} tokens")
    return 0


def delete(args: argparse.Namespace) -> int:
    """Remove runs for good: by id, by user or by age."""
    given = {"user": args.user, "older_than": args.older_than}
    filters = {name: value for name, value in given.items() if value is not None}
    if not (args.runs or filters):
        raise SetupError("Say which runs to delete: RUN..., --user or --older-than.")
    if args.user == "":  # as from a variable that is not set
        raise SetupError("--user is empty: name the user whose runs to delete.")
    from plainloop.memory import Memory

    warn_of_missing_store(args.store)
    with Agent(store=args.store, memory=Memory(args.store)) as agent:
        for run_id in args.runs:
            if not agent.runs(id=run_id):
                raise unknown_run(run_id)
        if args.runs:  # all at once, since each deletion rewrites the file
            matching = [r for each in set(args.runs) for r in agent.runs(id=each, **filters)]
            count = block_on(delete_runs(agent.journal, matching, by_age="older_than" in filters))
        else:
            matching = agent.runs(**filters)
            count = agent.delete(**filters)
    report, text = {"deleted": count}, f"Deleted {_runs(count)}."
    if "older_than" in filters:
        report["kept"] = kept = max(len(matching) - count, 0)
        if kept:
            text += f" Kept {_runs(kept)} still open: `plainloop pending` lists what waits."
    out_either(args.json, report, text)
    return 0


def _runs(count: int) -> str:
    return "1 run" if count == 1 else f"{count} runs"


def _count(text: str) -> int:
    if not re.fullmatch(r"\d{1,18}", text):
        raise argparse.ArgumentTypeError("write a whole number, such as 20")
    return int(text)


def _age(text: str) -> timedelta:
    if not (age := re.fullmatch(r"(\d{1,5}(?:\.\d+)?)([mhdw]?)", text.lower())):
        raise argparse.ArgumentTypeError("write an age such as 30d, 12h or 4w")
    return timedelta(**{_UNITS[age[2] or "d"]: float(age[1])})
