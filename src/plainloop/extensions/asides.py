"""Two ways for an extension to ask the run's model something that is not a turn.

Both are recorded, guarded and paid for by the run. Neither waits for a retry.
"""

import logging

from plainloop import budget
from plainloop._util.redaction import describe
from plainloop._util.text import encodable
from plainloop.charges import pay_for
from plainloop.errors import ModelError, RunBusy, StoreError
from plainloop.events import Aside, Replied, Requested
from plainloop.guards import apply_guards
from plainloop.loop import MAX_LESSONS, choose_model, request
from plainloop.messages import Json, Reply, Usage
from plainloop.prompt import build_request
from plainloop.run import Run

log = logging.getLogger("plainloop")


async def ask_aside(run: Run, aside: Aside) -> str | None:
    """Ask between the loop's own requests. Return the reply, or None if the request failed.

    A ceiling or a guard raises Stop. A replay compares the request, and gives the recorded reply.
    """
    state = run.state
    while aside.purpose not in state.aside_replies:  # after a crash, it may be there already
        await choose_model(run)
        await request(run, aside, recover=False)
        if not (state.setbacks.failure and state.setbacks.failure.learned):
            break
    return state.aside_replies.get(aside.purpose)


async def ask_beside(run: Run, aside: Aside) -> str | None:
    """Ask while the loop goes on, in a task from `run.start_task`.

    Return the reply; or None if the request failed, a ceiling or a guard stopped it, or the run
    is a replay or an evaluation. Record what you make of the reply, since its text is not stored.
    """
    if run.config.effects.is_rehearsal:
        return None
    try:
        reply = await _complete_beside(run, aside)
        said = Replied(encodable(reply.text), finish=reply.finish, run_id=run.state.id)
        return (await apply_guards(run.config.guards, said, run.context)).text
    except (StoreError, RunBusy):
        raise
    except Exception as error:
        log.warning("Run %s has no %s reply: %s", run.state.id, aside.purpose, describe(error))
        return None


async def _complete_beside(run: Run, aside: Aside) -> Reply:
    model, conversation = run.model, run.state.conversation
    assert model
    if pacer := getattr(model, "pacer", None):  # the provider limits the rate
        await pacer.wait_for_turn()
    wanted = budget.plan_request(run.state, aside).replace(model=conversation.model)
    built = build_request(conversation, wanted)
    learned: Json = built.learned

    async def send(granted: Requested) -> tuple[Reply, Usage | None]:
        sent = built.replace(max_output=granted.max_output, learned=learned)
        reply = await model.complete(sent, None)
        return reply, reply.usage

    for _ in range(MAX_LESSONS):
        try:
            return await pay_for(run, aside.purpose, wanted, send)
        except ModelError as error:  # a refusal may say how to ask this provider
            if learned | error.learned == learned:
                raise
            learned = learned | error.learned
            cap = learned.get("max_output", wanted.max_output)
            wanted = wanted.replace(max_output=min(wanted.max_output, cap))
    return await pay_for(run, aside.purpose, wanted, send)
