"""Putting a run's open items to the person at the terminal."""

from collections import defaultdict
from typing import Any

from plainloop.cli.keyboard import Keyboard
from plainloop.cli.terminal import say
from plainloop.protocols import Pending

Choice = tuple[str, Any]  # an argument of `resume`, and the item's value in it


def ask_about(items: list[Pending], keyboard: Keyboard) -> dict[str, Any]:
    """Ask about each item that a person can decide, and return the arguments for `resume`."""
    decisions: dict[str, Any] = defaultdict(dict)
    for item in items:
        if item.kind == "question":
            choice = _answer(item, keyboard)
        elif item.kind in ("approval", "in_doubt"):
            choice = _verdict(item, keyboard)
        else:
            continue
        if choice:
            argument, value = choice
            decisions[argument][item.id] = value
    return decisions


def _answer(item: Pending, keyboard: Keyboard) -> Choice | None:
    say(f"\n{item.why}")
    answer = keyboard.ask("Your answer, or [Enter] to answer later: ")
    return ("results", answer) if answer else None


def _verdict(item: Pending, keyboard: Keyboard) -> Choice | None:
    say(f"\n{item.why}\n  {item}")
    for message in item.later_messages:
        say(f"  The user has said since: {message}")
    if item.kind == "in_doubt":
        prompt = "Run this call? [y] run it again, [n] leave it, [d] it was done"
    elif item.approver == "user":
        prompt = "Do you confirm this, as the user? [y] yes, [n] no"
    else:
        prompt = "Run this call? [y] yes, [n] no"
    answer = (keyboard.ask(f"{prompt}, [Enter] decide later: ") or "").lower()
    if answer in ("y", "yes"):
        return "approve", None
    if answer in ("n", "no"):
        return "deny", keyboard.ask("Why? (optional) ") or ""
    if answer == "d" and item.kind == "in_doubt":
        return "results", keyboard.ask("What was its result? ") or "Done."
    return None
