"""The commands that make a run go: run, chat, approve, deny and resume."""

import argparse
import contextlib
import getpass
import os
import re
import shlex
import sys
from collections.abc import Generator
from typing import Any

from plainloop.agent import Agent
from plainloop.budget import Limits
from plainloop.cli import apps
from plainloop.cli.options import Commands, add_command, json_object
from plainloop.cli.terminal import Follower, out, out_json, say
from plainloop.errors import SetupError
from plainloop.events import Event
from plainloop.models.model import Model
from plainloop.runs.result import Result

STATUS = {"done": 0, "escalated": 1, "running": 1, "pending": 3}


def add_commands(commands: Commands) -> None:
    for command in (run, chat, approve, deny, resume):
        parser = add_command(commands, command, json=command is not chat)
        add = parser.add_argument
        if command in (run, chat):
            add("app", metavar="APP", nargs="?")
            add("--thread", help="a conversation to continue")
        else:
            add("app", metavar="APP")
            add("run", metavar="RUN")
            add("--by", help="who decides (default: your login name)")
        if command is run:
            add("goal", metavar="GOAL")
        if command in (approve, deny):
            add("calls", metavar="CALL", nargs="+", help="the id of a pending call")
        if command is approve:
            add("--arguments", metavar="JSON", help="corrected arguments, for one call")
        if command is deny:
            add("--reason", default="", help="what the model is told")
        if command is resume:
            about = "what a call in doubt really did"
            add("--result", nargs=2, action="append", metavar=("CALL", "TEXT"), help=about)
        add("--model", help='such as "deepseek:deepseek-flash" (default: the app\'s)')
        add("--user", help="whose run it is")
        for limit in Limits.__annotations__:
            add(f"--{limit.replace('_', '-')}", type=float, metavar="N")


def run(args: argparse.Namespace) -> int:
    """Work on one goal."""
    if args.app is None and args.goal.endswith(".py") and os.path.isfile(args.goal):
        raise SetupError(f'Say what to do, as in: plainloop run {args.goal} "your goal".')
    with load_agent(args, default_local=True) as agent:
        return _finish(agent, args, agent.stream(args.goal, thread=args.thread, **_common(args)))


def chat(args: argparse.Namespace) -> int:
    """Talk with an agent, one line a message."""
    thread = args.thread or f"chat-{os.urandom(4).hex()}"
    with load_agent(args, default_local=True) as agent:
        say(f"Thread {thread}. Type /exit to leave.")
        while (line := ask("> ")) not in (None, "/exit"):
            if line:
                with contextlib.suppress(KeyboardInterrupt):  # it ends the turn, not the chat
                    _finish(agent, args, agent.stream(line, thread=thread, **_common(args)))
    return 0


def approve(args: argparse.Namespace) -> int:
    """Approve pending calls, or run a call in doubt again."""
    if args.arguments and len(args.calls) > 1:
        raise SetupError("--arguments corrects one call: approve the others separately.")
    corrected = json_object("--arguments", args.arguments) if args.arguments else None
    return _resume(args, approve=dict.fromkeys(args.calls, corrected))


def deny(args: argparse.Namespace) -> int:
    """Deny pending calls."""
    return _resume(args, deny=dict.fromkeys(args.calls, args.reason))


def resume(args: argparse.Namespace) -> int:
    """Go on with a run that escalated or crashed, or settle a call in doubt."""
    return _resume(args, results=dict(args.result or ()))


def _resume(args: argparse.Namespace, **decisions: Any) -> int:
    with load_agent(args, default_local=False) as agent:
        if agent.model is None:
            # A run that began on the embedded model goes on there. A paid one must be named.
            names = [e.model.name for e in agent.events(args.run) if hasattr(e, "model")]
            if names and re.match("local(:|$)", names[-1]):
                agent.model = Model(names[-1])
        events = agent.stream_resume(args.run, by=_who(args), **decisions, **_common(args))
        return _finish(agent, args, events)


def load_agent(args: argparse.Namespace, *, default_local: bool) -> Agent:
    args.app = args.app or "plainloop.cli.starter:agent"
    agent = apps.load(args.app, args.store, args.model)
    if agent.model is None and default_local:
        say('Using the embedded model "local", which is for trying things out.')
        say("Choose another with --model or PLAINLOOP_MODEL.")
        agent.model = Model("local")
    return agent


def _common(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("user", *Limits.__annotations__)}


def _finish(agent: Agent, args: argparse.Namespace, events: Generator[Event, None, None]) -> int:
    """Follow a run to its end, putting its questions to whoever is at the terminal."""
    follower, as_json = Follower(), getattr(args, "json", False)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what a tool prints is not the answer
            while True:
                with contextlib.closing(events):
                    result = follower.follow(events)
                at_terminal = sys.stdin.isatty() and sys.stderr.isatty() and not as_json
                if not (result.outcome == "pending" and at_terminal and (said := _decide(result))):
                    break
                events = agent.stream_resume(result.id, by=_who(args), **said)
    except KeyboardInterrupt:
        if follower.run_id:
            say(f"\nInterrupted. To go on: {_command(args, 'resume', follower.run_id)}")
        raise

    if as_json:
        out_json(result.to_dict())
    elif result.outcome != "done":
        say(result.summary)
        for line in _ways_on(args, result):
            say(f"  {line}")
    elif not (sys.stdout.isatty() and sys.stderr.isatty() and follower.shown == str(result)):
        out(str(result))
    return STATUS[result.outcome]


def _decide(result: Result) -> dict[str, Any]:
    said: dict[str, dict[str, Any]] = {}
    for call in result.pending:
        doubt = call.kind == "in_doubt"
        say(f"\n{call.why}\n  {call}")
        choices = "[y] run it again, [n] leave it, [d] it was done" if doubt else "[y] yes, [n] no"
        answer = (ask(f"Run this call? {choices}, [Enter] decide later: ") or "").lower()
        if answer in ("y", "yes"):
            said.setdefault("approve", {})[call.id] = None
        elif answer in ("n", "no"):
            said.setdefault("deny", {})[call.id] = ask("Why? (optional) ") or ""
        elif answer == "d" and doubt:
            said.setdefault("results", {})[call.id] = ask("What was its result? ") or "Done."
    return said


def _ways_on(args: argparse.Namespace, result: Result) -> list[str]:
    if result.reason == "superseded":
        return []
    lines = [] if result.pending else [_command(args, "resume", result.id)]
    for call in result.pending:
        lines += [_command(args, verb, result.id, call.id) for verb in ("approve", "deny")]
        if call.kind == "in_doubt":
            lines.append(_command(args, "resume", result.id, "--result", call.id, "what it did"))
    return lines


def _command(args: argparse.Namespace, verb: str, *words: str) -> str:
    given = [(f"--{name}", getattr(args, name)) for name in ("store", "model")]
    options = [word for pair in given if pair[1] and "://" not in pair[1] for word in pair]
    return shlex.join(["plainloop", verb, args.app, *words, *options])


def ask(prompt: str) -> str | None:
    if sys.stdin.isatty():
        say(prompt, end="")
    line = sys.stdin.readline()
    return line.strip() if line else None


def _who(args: argparse.Namespace) -> str | None:
    with contextlib.suppress(OSError, KeyError):  # a container may have no login name
        return getattr(args, "by", None) or getpass.getuser()
    return None
