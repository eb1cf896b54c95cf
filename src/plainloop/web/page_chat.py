"""The chat. A customer has their own; staff may chat as any user, and see the calls too."""

import secrets
from typing import Annotated

from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.responses import Response

from plainloop.protocols import RunRecord
from plainloop.service.rights import require_staff
from plainloop.web.context import Endpoint, RequestContext
from plainloop.web.page import off_the_loop, page
from plainloop.web.views.chat import entries_of

PER_PAGE = 25


class Which(Struct):
    user: str | None = None
    thread: str | None = None
    before: str | None = None  # the id of the first turn of the page after
    page: Annotated[int, Meta(ge=1, le=1_000_000)] = 1


@off_the_loop
async def chat(context: RequestContext, asked: Which) -> Response:
    user, thread = _user(context, asked), asked.thread or secrets.token_hex(6)
    turns = await _turns(context, user, thread, asked.before) if asked.thread else []
    entries = []
    for record in reversed(turns[:PER_PAGE]):
        entries += await entries_of(context.agent.journal, record, for_staff=context.caller.staff)
    entries.sort(key=lambda entry: entry.at)
    running = {entry.state.id: entry.state for entry in entries if not entry.state.ended}
    return await page(
        context,
        "chat",
        user=user or "",
        thread=thread,
        entries=entries,
        running=list(running.values()),
        earlier=turns[PER_PAGE - 1].id if turns[PER_PAGE:] else None,
        is_latest=not asked.before,
    )


async def _turns(
    context: RequestContext, user: str | None, thread: str, before: str | None
) -> list[RunRecord]:
    """List, newest first, the turns of a page and one more."""
    journal, rights = context.agent.journal, context.service.rights
    # With no user, the filter lets through every user's thread of this name.
    limit = PER_PAGE + 1 if user else None
    found = await journal.runs(thread=thread, user=user, before=before, limit=limit)
    # A turn below 0 is scheduled for later, and is not yet part of the conversation.
    own = [record for record in found if record.user == user and record.turn >= 0]
    return [each for each in own if rights.may_see(context.caller, each.id, each)][: PER_PAGE + 1]


@off_the_loop
async def chats(context: RequestContext, asked: Which) -> Response:
    user, found = _user(context, asked), []
    if overview := context.app.indexer.overview:
        agent, skip = context.agent, (asked.page - 1) * PER_PAGE
        found = await overview.threads(agent.name, agent.origin, user, skip, PER_PAGE + 1)
    return await page(
        context,
        "chats",
        user=user or "",
        threads=found[:PER_PAGE],
        number=asked.page,
        more=len(found) > PER_PAGE,
    )


def _user(context: RequestContext, asked: Which) -> str | None:
    if context.app.read_only:
        raise HTTPException(404, "To chat, start `plainloop serve APP`.")
    if context.caller.is_customer:
        return context.caller.name
    require_staff(context.caller)
    return asked.user


ENDPOINTS = [
    Endpoint("GET", "/chat", chat, Which, staff_only=False),
    Endpoint("GET", "/chat/all", chats, Which, staff_only=False),
]
