"""`plainloop memory list|add|search|forget`."""

import argparse
import logging
from datetime import datetime
from typing import TYPE_CHECKING

from plainloop._util.text import one_line
from plainloop.cli.options import Commands, add_command, warn_of_missing_store
from plainloop.cli.terminal import out, out_either, out_json, say
from plainloop.errors import SetupError

if TYPE_CHECKING:
    from plainloop.memory import Fact, Memory


def add_commands(commands: Commands) -> None:
    add = add_command(commands, memory).add_argument
    add("action", choices=["list", "add", "search", "forget"])
    add("words", metavar="TEXT", nargs="*", help="the fact, the query, or the ids to forget")
    add("--user", help="whose facts (default: those of no user); alone, forget removes them all")
    add("--key", help="add: replace the fact that has this key")
    add("--embed", metavar="MODEL", help='add, search: "local", or an embedding model')
    add("--limit", type=int, help="at most this many (default: list all, search 5)")


def memory(args: argparse.Namespace) -> int:
    """List, add, search or forget long-term facts."""
    from plainloop.memory import Memory

    logging.getLogger("plainloop.memory").setLevel(logging.WARNING)  # say if the embedder fails
    text, user = " ".join(args.words), args.user
    if args.action in ("add", "search") and not text.strip():
        raise SetupError(f'Give the text too, as in: plainloop memory {args.action} "peanuts".')
    if args.action == "list" and text:
        raise SetupError("list takes no text: use --user NAME, or plainloop memory search.")
    if args.action != "add":
        warn_of_missing_store(args.store)
    with Memory(args.store, embed=args.embed) as facts:
        if args.action == "forget":
            return _forget(facts, args)
        if args.action == "add":
            found = facts.remember(text, user=user, key=args.key)
        elif args.action == "search":
            found = facts.recall(text, 5 if args.limit is None else args.limit, user=user)
        else:
            found = facts.facts(user=user, limit=args.limit)
        if user is None and args.action != "add" and (users := facts.users()):
            say(f"Named users have their own facts; add --user: {one_line(', '.join(users), 200)}")
    if args.json:
        out_json(found)
    elif found:
        out("\n".join(map(_line, found)))
    else:
        say("No facts found.")
    return 0


def _forget(facts: "Memory", args: argparse.Namespace) -> int:
    if not args.words and args.user is None:
        raise SetupError("Say what to forget: the ids of facts, or --user NAME for all of theirs.")
    counts = {i: facts.forget(i, user=args.user) for i in dict.fromkeys(args.words or [None])}
    total, unknown = sum(counts.values()), [i for i, count in counts.items() if i and not count]
    out_either(args.json, {"forgotten": total}, f"Forgot {total} fact{'s' * (total != 1)}.")
    if unknown:
        say(f"plainloop: There is no fact {', '.join(unknown)}: see plainloop memory list.")
    return 1 if unknown else 0


def _line(fact: "Fact") -> str:
    notes = [f"{name} {value}" for name in ("key", "source") if (value := getattr(fact, name))]
    text = f"{fact.text}  ({', '.join(notes)})" if notes else fact.text
    return (
        f"{fact.id}  {datetime.fromtimestamp(fact.created):%Y-%m-%d %H:%M}  {one_line(text, 2000)}"
    )
