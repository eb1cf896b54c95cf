"""The button "Try again from here" on a step: today's agent goes on, in a rehearsal."""

from starlette.exceptions import HTTPException

from plainloop.errors import SetupError
from plainloop.evals.forking import areplay_from
from plainloop.messages import Json
from plainloop.runs import trace
from plainloop.runs.load import find_run
from plainloop.web.context import Endpoint, RequestContext
from plainloop.web.page import fragment


async def try_again(context: RequestContext) -> Json:
    """Ask the model from the request in the path on, and render the two paths side by side."""
    agent, seq = context.agent, context.request.path_params["seq"]
    if context.app.read_only:
        raise HTTPException(403, "A viewer asks no model: use `plainloop replay --live-from`.")
    top = context.run
    while top.parent:
        top = await find_run(agent.journal, top.parent)
    if top.agent != agent.name:
        raise SetupError(f"This run is {top.agent}'s: try it again where that agent is served.")
    requests = await trace.requests_of(agent.journal, context.run.id)
    step = next((s.step for s in requests if s.intent.seq == seq and not s.intent.aside), None)
    if step is None:
        raise HTTPException(404, f"Event {seq} is not a step.")
    fork = await areplay_from(agent, context.run.id, step)
    return {"html": bytes(fragment(context, "again", fork=fork).body).decode()}


ENDPOINTS = [Endpoint("POST", "/runs/{run}/{seq:int}/again", try_again)]
