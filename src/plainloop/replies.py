"""From what a model sent to what is stored: calls made sound, cost added, the guard heard."""

import re
from collections.abc import Collection

from plainloop import budget
from plainloop.errors import Stop
from plainloop.events import Noted, Replied, Requested
from plainloop.kit import Kit
from plainloop.messages import Call, Message, Usage
from plainloop.protocol import Reply
from plainloop.run import Run
from plainloop.state import State
from plainloop.text import measure_message
from plainloop.tools.repair import parse_json

CUT_OFF = "(cut off at the output limit)"

# Ids end up in commands and URLs that people run, so a model does not get to pick odd ones.
_PLAIN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,63}")


async def receive(run: Run, reply: Reply, intent: Requested, seconds: float) -> None:
    usage = reply.usage if reply.usage and reply.usage.input_tokens else _estimate(reply, intent)
    cents = budget.cost_cents(run.state.conversation.model, usage)
    bill = Replied(
        usage=usage, cost_cents=cents, estimated=usage is not reply.usage, seconds=seconds
    )
    calls = () if intent.aside else _sound_calls(run, reply)
    event = bill.replace(
        text=reply.text, calls=calls, finish=reply.finish, reasoning=reply.reasoning
    )
    if run.parts.guards:
        try:
            passed = await run.screen(event)
            screened = [(await run.screen(call)).replace(id=call.id) for call in passed.calls]
        except Stop:
            run.record(bill.replace(withheld=True))
            raise
        calls = with_distinct_ids(screened, run.state.conversation.results)
        event = event.replace(text=passed.text, calls=calls, reasoning=passed.reasoning)
    if not intent.aside:
        run.stream_whole(event.text)
    run.record(event)


def objection(state: State, kit: Kit) -> Noted | None:
    """Why a reply without calls cannot end the run, in words for the model."""
    reply = state.reply
    assert reply
    if reply.finish == "refused":
        return Noted("refused", "The reply was refused or filtered by the provider.")
    if not reply.text.strip():
        return Noted("empty", "Your reply was empty. Call a tool, or give your answer.")
    if reply.finish == "length":
        return Noted("cut_off", "Your reply was cut off. Continue exactly where it stopped.")
    if reply.text.rstrip().endswith("</tool_call>"):
        return Noted(
            "invalid", "Your call did not run. Make it as a tool call, with no other text."
        )
    for extension in kit.extensions:
        if noted := extension.objection(state):
            return noted
    if kit.output:
        try:
            kit.output.parse(state.answer)
        except ValueError as error:
            return Noted("invalid", f"Your answer does not fit the schema: {error}. Send it again.")
    return None


def with_distinct_ids(calls: list[Call], taken: Collection[str]) -> tuple[Call, ...]:
    """Providers repeat and omit ids. Theirs is kept only if it is plain and new."""
    found: dict[str, Call] = {}
    number = len(taken)
    for call in calls:
        while call.id in taken or call.id in found or not _PLAIN_ID.fullmatch(call.id):
            number += 1
            call = call.replace(id=f"call_{number}")
        found[call.id] = call
    return tuple(found.values())


def parsed(call: Call) -> Call:
    if call.unparsed is None:
        return call
    try:
        arguments = parse_json(call.unparsed)
        if isinstance(arguments, str):  # encoded twice
            arguments = parse_json(arguments)
    except ValueError:
        return call
    return Call(call.name, arguments, call.id) if isinstance(arguments, dict) else call


def _sound_calls(run: Run, reply: Reply) -> tuple[Call, ...]:
    if not reply.calls or reply.finish == "refused":
        return ()
    calls = [parsed(call.replace(name=run.kit.own_name(call.name))) for call in reply.calls]
    if reply.finish == "length":
        # Even if it parses: some servers close the braces of a call that they cut off.
        calls[-1] = Call(calls[-1].name, {}, calls[-1].id, CUT_OFF)
    return with_distinct_ids(calls, run.state.conversation.results)


def _estimate(reply: Reply, intent: Requested) -> Usage:
    """From above, so that the ceilings still hold for a server that reports no usage."""
    sent = Message("assistant", reply.text, calls=reply.calls, reasoning=reply.reasoning)
    output = intent.max_output if reply.finish == "length" else measure_message(sent).bound
    return Usage(intent.max_input, min(output, intent.max_output))
