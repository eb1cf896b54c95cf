"""The pages. They are rendered on the server; the scripts keep them fresh and post their forms."""

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from plainloop.web import page_again, page_chat, page_inbox, page_runs
from plainloop.web.context import Endpoint, RequestContext
from plainloop.web.page import html, page
from plainloop.web.views.rendering import compile_templates

FACTS_SHOWN = 200


class FactFilter(Struct):
    user: str | None = None
    search: str = ""


async def memory(context: RequestContext, asked: FactFilter) -> Response:
    kept = context.agent.fact_memory
    if kept is None or not kept.can_list:
        return await page(context, "memory", asked=asked, facts=None)
    if asked.search:
        facts = await kept.arecall(asked.search, FACTS_SHOWN, user=asked.user)
    else:
        facts = await kept.afacts(user=asked.user, limit=FACTS_SHOWN)
    users, full = await kept.ausers(), len(facts) == FACTS_SHOWN
    return await page(context, "memory", asked=asked, facts=facts, users=users[:1000], full=full)


def refusal(request: Request, error: HTTPException) -> Response:
    root = request.scope.get("root_path", "")
    caller = getattr(request.state, "caller", None)
    if caller and caller.is_customer and request.scope["path"] == f"{root}/":
        return RedirectResponse(f"{root}/chat", 303)
    return html(request, "refusal", error.status_code, error=error)


def warm_up() -> None:
    """Compile the templates, which takes longer than any page, so that no visitor waits for it."""
    compile_templates()


ENDPOINTS = [
    *page_runs.ENDPOINTS,
    *page_again.ENDPOINTS,
    *page_inbox.ENDPOINTS,
    *page_chat.ENDPOINTS,
    Endpoint("GET", "/memory", memory, FactFilter),
]
