"""An agent that a webhook starts, and that waits for a slow job with no process held.

    pip install fastapi
    export PLAINLOOP_MODEL=local WEBHOOK_SECRET=choose-one
    uvicorn webhook_export:app --app-dir examples     # takes the webhooks
    plainloop worker examples/webhook_export.py       # does the runs, and fires their timeouts

    curl localhost:8000/tickets -H "X-Secret: $WEBHOOK_SECRET" --json \\
         '{"event_id": "evt_81", "ticket": "T-7", "text": "Send me the export for 2026-11."}'
    curl localhost:8000/jobs/JOB -H "X-Secret: $WEBHOOK_SECRET" --json '{"url": "/files/11.csv"}'

Either webhook may come twice, and either process may restart at any time.
"""

import hmac
import os
from datetime import timedelta
from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException
from pydantic import BaseModel

from plainloop import Agent, Context, SetupError, Wait, tool
from plainloop.events import Asked, Ended, Event


@tool(repeatable=True)
def export(month: str, context: Context) -> Wait:
    """Export one month's invoices, and give the file's address. The month is like 2026-11."""
    job = context.idempotency_key  # the same after a crash, so the job system can drop a repeat
    print(f"Starting job {job} for {month}.", flush=True)  # call your job system here
    return Wait(f"export:{job}", timeout=timedelta(days=2))


@tool(requires_approval=True)
def reply_to_ticket(text: str, context: Context) -> str:
    """Send the reply to the person who opened the ticket."""
    print(f"Reply to {context.metadata['ticket']}: {text}", flush=True)
    return "Sent."


def tell_the_team(event: Event) -> None:
    """Post to your team's chat here. If this raises, it is called again, also after a crash."""
    if isinstance(event, Asked) and event.kind in ("approval", "in_doubt"):
        print(f"{event.name}({event.arguments}) needs you: {event.why}")
        print(f"  plainloop approve {__file__} {event.top_run_id} {event.pending_id}", flush=True)
    elif isinstance(event, Ended):
        print(event.result.summary, flush=True)


agent = Agent(
    name="exports",
    instructions="You handle tickets that ask for an export. Make it, then reply with its address.",
    tools=[export, reply_to_ticket],
    notify=tell_the_team,
)


def check_secret(x_secret: Annotated[str, Header()] = "") -> None:
    secret = os.environ.get("WEBHOOK_SECRET", "")
    if not (secret and hmac.compare_digest(x_secret.encode(), secret.encode())):
        raise HTTPException(401, "Send WEBHOOK_SECRET in the header X-Secret.")


app = FastAPI(dependencies=[Depends(check_secret)])


class Ticket(BaseModel):
    event_id: str
    ticket: str
    text: str


@app.post("/tickets", status_code=202)
async def ticket_opened(body: Ticket) -> dict:
    try:
        run_id = await agent.asubmit(body.text, key=body.event_id, metadata={"ticket": body.ticket})
    except SetupError as error:
        raise HTTPException(400, str(error)) from None
    return {"run": run_id}


@app.post("/jobs/{job}")
async def job_finished(job: str, result: dict) -> dict:
    outcome = await agent.adeliver(f"export:{job}", result)
    return {"run": outcome.id if outcome else None}
