"""Guards: the user's functions, which see text and calls before they are stored or used."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from plainloop._util.aio import FAILURES, pass_on_cancellation, resolved
from plainloop._util.redaction import describe, redact
from plainloop.errors import SetupError, Stop, ToolError
from plainloop.events import CallFinished, Event, Goal, Replied
from plainloop.messages import Call
from plainloop.tools.context import Context

log = logging.getLogger("plainloop")

Guarded = TypeVar("Guarded", bound=Event | Call)
GuardFunction = Callable[[Any, Context], Any]
Guards = GuardFunction | Mapping[Any, GuardFunction]

_KINDS = (Goal, Replied, Call, CallFinished)


class Guard(NamedTuple):
    function: GuardFunction
    kinds: tuple[type, ...]  # what it sees


def as_guards(given: Guards) -> tuple[Guard, ...]:
    """Read `Agent(guard=)`: one function for everything, or a function for each type."""
    if callable(given):
        return (Guard(given, _KINDS),)
    if isinstance(given, Mapping) and all(k in _KINDS and callable(f) for k, f in given.items()):
        return tuple(Guard(function, (kind,)) for kind, function in given.items())
    raise SetupError(
        "guard must be a function, or a dict from Goal, Replied, Call or CallFinished to one."
    )


async def apply_guards(guards: Sequence[Guard], event: Guarded, context: Context) -> Guarded:
    """Return what the guards make of an event.

    Raises ToolError if a guard refuses a call, and Stop if one stops the run or fails.
    """
    try:
        for guard in guards:
            if type(event) in guard.kinds:
                event = await _apply(guard, event, context)
    except Stop:
        raise
    except FAILURES as error:
        pass_on_cancellation(error)
        if isinstance(error, ToolError) and isinstance(event, Call):
            raise
        log.exception("The guard failed, so the run stops.")
        raise Stop(f"The guard failed with {describe(error)}") from error
    return event


async def guard_calls(
    guards: Sequence[Guard], calls: Sequence[Call], context: Context
) -> tuple[tuple[Call, ...], dict[str, str]]:
    """Return the calls as the guards leave them, and the words of each refusal by call id."""
    passed, refusals = [], {}
    for call in calls:
        try:
            call = (await apply_guards(guards, call, context)).replace(id=call.id, via=call.via)
        except ToolError as refusal:
            refusals[call.id] = redact(str(refusal))
        passed.append(call)
    return tuple(passed), refusals


async def _apply(guard: Guard, event: Guarded, context: Context) -> Guarded:
    if isinstance(event, Event):
        event = event.replace(run_id=context.run_id)
    passed = await resolved(guard.function(event, context))
    if passed is None:
        passed = event
    if type(passed) is not type(event):
        raise TypeError(f"it returned {type(passed).__name__} for a {type(event).__name__}")
    # Going through JSON proves that the journal can store it and read it back.
    return msgspec.json.decode(msgspec.json.encode(passed), type=type(event))
