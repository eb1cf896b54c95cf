"""From what a model sent to what is stored: calls made sound, cost added, the guard heard."""

from plainloop import budget
from plainloop.errors import Stop
from plainloop.events import Noted, Replied, Requested
from plainloop.messages import (
    CUT_OFF,
    Call,
    Message,
    Reply,
    Usage,
    measure_message,
    parsed,
    with_distinct_ids,
)
from plainloop.run import Run, apply_guards
from plainloop.state import State
from plainloop.tools.toolset import Toolset


async def receive(run: Run, reply: Reply, intent: Requested, seconds: float) -> None:
    usage = reply.usage if reply.usage and reply.usage.input_tokens else _estimate(reply, intent)
    cents = budget.cost_cents(run.state.conversation.model, usage)
    calls = () if intent.aside else _sound_calls(run, reply)
    estimated = usage is not reply.usage
    event = Replied(
        reply.text, calls, reply.finish, reply.reasoning, usage, cents, estimated, seconds
    )
    if run.config.guards:
        try:
            passed = await apply_guards(run.config, event)
            screened = [
                (await apply_guards(run.config, call)).replace(id=call.id) for call in passed.calls
            ]
        except Stop:
            run.record(
                event.replace(text="", calls=(), finish="stop", reasoning=None, withheld=True)
            )
            raise
        calls = with_distinct_ids(screened, run.state.conversation.results)
        event = event.replace(text=passed.text, calls=calls, reasoning=passed.reasoning)
    if not intent.aside:
        run.stream_whole(event.text)
    run.record(event)


def objection(state: State, toolset: Toolset) -> Noted | None:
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
    for extension in toolset.extensions:
        if noted := extension.objection(state):
            return noted
    if toolset.output:
        try:
            toolset.output.parse(state.answer)
        except ValueError as error:
            return Noted("invalid", f"Your answer does not fit the schema: {error}. Send it again.")
    return None


def _sound_calls(run: Run, reply: Reply) -> tuple[Call, ...]:
    if not reply.calls or reply.finish == "refused":
        return ()
    calls = [parsed(call.replace(name=run.toolset.own_name(call.name))) for call in reply.calls]
    if reply.finish == "length":
        # Even if it parses: some servers close the braces of a call that they cut off.
        calls[-1] = Call(calls[-1].name, {}, calls[-1].id, CUT_OFF)
    return with_distinct_ids(calls, run.state.conversation.results)


def _estimate(reply: Reply, intent: Requested) -> Usage:
    """From above, so that the ceilings still hold for a server that reports no usage."""
    sent = Message("assistant", reply.text, calls=reply.calls, reasoning=reply.reasoning)
    output = intent.max_output if reply.finish == "length" else measure_message(sent).bound
    return Usage(intent.max_input, min(output, intent.max_output))
