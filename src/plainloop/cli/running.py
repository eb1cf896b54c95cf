"""The commands that make a run go: run, chat, approve, deny, resume, send and deliver."""

import argparse
import contextlib
import functools
import getpass
import os
import re
import shlex
import sys
from collections.abc import Generator
from typing import Any

import msgspec

from plainloop._util.aio import block_on
from plainloop.agent import Agent
from plainloop.budget import Limits
from plainloop.cli import apps
from plainloop.cli.asking import ask_about
from plainloop.cli.keyboard import EXIT, Keyboard, LiveKeyboard
from plainloop.cli.options import Commands, add_command, json_object
from plainloop.cli.terminal import Follower, out, out_either, out_json, say
from plainloop.errors import PlainloopError, SetupError
from plainloop.events import Event
from plainloop.models.model import Model
from plainloop.runs.load import load_state
from plainloop.runs.result import Result
from plainloop.runs.service import store_delivery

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
            add("--key", help="names the request: the same key again gives the same run")
            add("--metadata", metavar="JSON", help="an object that is stored with the run")
        if command in (approve, deny):
            add("calls", metavar="CALL", nargs="+", help="the id of a pending call")
        if command is approve:
            add("--arguments", metavar="JSON", help="corrected arguments, for one call")
        if command is deny:
            add("--reason", default="", help="what the model is told")
        if command is resume:
            about = "the answer to a question, or what a call in doubt really did"
            add("--result", nargs=2, action="append", metavar=("CALL", "TEXT"), help=about)
        add("--model", help='such as "deepseek:deepseek-flash" (default: the app\'s)')
        add("--user", help="whose run it is")
        for limit in Limits.__annotations__:
            add(f"--{limit.replace('_', '-')}", type=float, metavar="N")

    add = add_command(commands, send).add_argument
    add("app", metavar="APP")
    add("run", metavar="RUN")
    add("message", metavar="MESSAGE")
    add("--user", help="whose run it must be")

    add = add_command(commands, deliver).add_argument
    add("app", metavar="APP")
    add("key", metavar="KEY")
    add("value", metavar="JSON", nargs="?", default="null", help="the waiting call's result")
    add("--model", help="in place of the app's own")


def run(args: argparse.Namespace) -> int:
    """Work on one goal."""
    if args.app is None and args.goal.endswith(".py") and os.path.isfile(args.goal):
        raise SetupError(f'Say what to do, as in: plainloop run {args.goal} "your goal".')
    metadata = json_object("--metadata", args.metadata) if args.metadata else None
    with load_agent(args, default_local=True) as agent:
        events = agent.stream(
            args.goal, thread=args.thread, key=args.key, metadata=metadata, **_common(args)
        )
        return _report(args, *_follow(agent, args, events, Keyboard()))


def chat(args: argparse.Namespace) -> int:
    """Talk with an agent, one line a message. What you type while it works steers it."""
    thread = args.thread or f"chat-{os.urandom(4).hex()}"
    with load_agent(args, default_local=True) as agent:
        say(f"Thread {thread}. Type {EXIT} to leave.")
        keyboard = LiveKeyboard() if sys.stdin.isatty() else Keyboard()
        while (line := keyboard.next_message()) not in (None, EXIT):
            if not line:
                continue
            with contextlib.suppress(KeyboardInterrupt):  # it ends the turn, not the chat
                events = agent.stream(line, thread=thread, **_common(args))
                result, shown = _follow(agent, args, events, keyboard)
                if {item.kind for item in result.pending} == {"question"}:
                    out(str(result))  # the next message answers it
                else:
                    _report(args, result, shown)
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
    """Go on with a run that escalated or crashed, answer its question, or settle a doubt."""
    return _resume(args, results=dict(args.result or ()))


def send(args: argparse.Namespace) -> int:
    """Leave a message for a run, which reads it before its next step."""
    with apps.load(args.app, args.store) as agent:
        accepted = agent.send(args.run, args.message, user=args.user)
    refusal = "The run will not see it: it is over, or its guard has stopped the message."
    out_either(args.json, {"accepted": accepted}, "Sent." if accepted else refusal)
    return 0 if accepted else 1


def deliver(args: argparse.Namespace) -> int:
    """Give a waiting call its value, and go on with its run."""
    try:
        value = msgspec.json.decode(args.value)
    except (ValueError, RecursionError):
        raise SetupError(
            """Write the value as JSON, such as '{"rows": 12}', or '"done"' for text."""
        ) from None
    with load_agent(args, default_local=False) as agent:
        if run_id := block_on(store_delivery(agent, args.key, value)):
            _keep_embedded_model(agent, run_id)
        with contextlib.redirect_stdout(sys.stderr):  # what a tool prints is not the answer
            result = agent.deliver(args.key, value)
        if result:
            return _report(args, result, "")
    out_either(args.json, None, "Nothing waits for that key yet, so the value is kept for it.")
    return 0


def _resume(args: argparse.Namespace, **decisions: Any) -> int:
    with load_agent(args, default_local=False) as agent:
        _keep_embedded_model(agent, args.run)
        events = agent.stream_resume(args.run, by=_who(args), **decisions, **_common(args))
        return _report(args, *_follow(agent, args, events, Keyboard()))


def _keep_embedded_model(agent: Agent, run_id: str) -> None:
    """Let a run that began on the embedded model go on there. A paid one must be named."""
    if agent.model is None:
        name = block_on(load_state(agent.journal, run_id)).conversation.model.name
        if re.match("local(:|$)", name):
            agent.model = Model(name)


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


def _follow(
    agent: Agent,
    args: argparse.Namespace,
    events: Generator[Event, None, None],
    keyboard: Keyboard,
) -> tuple[Result, str]:
    """Follow a run to its end, putting its open items to whoever is at the terminal.

    Return its result, and the text that is last on the screen.
    """
    follower = Follower()
    steer = functools.partial(_steer, agent, follower)
    at_terminal = sys.stdin.isatty() and sys.stderr.isatty() and not getattr(args, "json", False)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what a tool prints is not the answer
            while True:
                with contextlib.closing(events), keyboard.steering(steer):
                    result = follower.follow(events)
                items = result.pending if at_terminal and result.outcome == "pending" else []
                if args.command is chat:  # there the next message answers a question
                    items = [item for item in items if item.kind != "question"]
                if not (decisions := ask_about(items, keyboard)):
                    return result, follower.shown
                events = agent.stream_resume(result.id, by=_who(args), **decisions)
    except KeyboardInterrupt:
        if follower.run_id:
            say(f"\nInterrupted. To go on: {_command(args, 'resume', follower.run_id)}")
        raise


def _steer(agent: Agent, follower: Follower, line: str) -> bool:
    try:
        return bool(follower.run_id) and agent.send(follower.run_id, line)
    except PlainloopError as error:
        say(f"plainloop: {error}")
        return False


def _report(args: argparse.Namespace, result: Result, shown: str) -> int:
    """Print the answer, or else the summary and the ways to go on. Return the exit status."""
    if getattr(args, "json", False):
        out_json(result.to_dict())
    elif result.outcome != "done":
        say(result.summary)
        for line in _ways_on(args, result):
            say(f"  {line}")
    elif not (sys.stdout.isatty() and sys.stderr.isatty() and shown == str(result)):
        out(str(result))
    return STATUS[result.outcome]


def _ways_on(args: argparse.Namespace, result: Result) -> list[str]:
    resume_it = _command(args, "resume", result.id)
    lines = [] if result.pending or result.reason == "superseded" else [resume_it]
    for item in result.pending:
        if item.kind in ("approval", "in_doubt"):
            lines += [_command(args, verb, result.id, item.id) for verb in ("approve", "deny")]
        if item.kind in ("in_doubt", "question"):
            text = "what it did" if item.kind == "in_doubt" else "your answer"
            lines.append(_command(args, "resume", result.id, "--result", item.id, text))
        elif item.kind == "event":
            lines.append(_command(args, "deliver", "KEY", "JSON"))
        elif item.kind == "timer":
            lines.append(resume_it)
    return lines


def _command(args: argparse.Namespace, verb: str, *words: str) -> str:
    given = [(f"--{name}", getattr(args, name)) for name in ("store", "model")]
    options = [word for pair in given if pair[1] and "://" not in pair[1] for word in pair]
    return shlex.join(["plainloop", verb, args.app, *words, *options])


def _who(args: argparse.Namespace) -> str | None:
    with contextlib.suppress(OSError, KeyError):  # a container may have no login name
        return getattr(args, "by", None) or getpass.getuser()
    return None
