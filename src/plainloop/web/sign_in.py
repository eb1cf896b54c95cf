"""Signing in with the token, and out again. These come before anyone is identified."""

from urllib.parse import parse_qs, quote, urlencode

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from plainloop.web.access import Access, refuse_other_sites
from plainloop.web.page import html

MAX_FORM_BYTES = 10_000


async def sign_in_or_out(request: Request, access: Access) -> Response | None:
    """Answer a request to one of the two addresses. Return None for any other."""
    root = request.scope.get("root_path", "")
    route = request.method, request.scope["path"].removeprefix(root)
    destination = request.query_params.get("next", "")
    if not destination.startswith("/") or destination[1:2] in ("/", "\\"):
        destination = f"{root}/"  # it might lead to another site

    if route == ("GET", "/sign-in"):
        return _form(request, access, destination, failed="failed" in request.query_params)
    if route == ("POST", "/sign-in"):
        refuse_other_sites(request)
        if not access.is_token(await _posted_token(request)):
            return _form(request, access, destination, failed=True)
        response = RedirectResponse(destination, 303)
        set_cookie(response, request, access)
        return response
    if route == ("POST", "/sign-out"):
        refuse_other_sites(request)
        response = RedirectResponse(f"{root}/sign-in", 303)
        response.delete_cookie(access.cookie[0], path=root or "/")
        return response
    return None


def ask_to_sign_in(request: Request, access: Access) -> Response:
    """Show a form that leads back to the page. A wrong token is taken out of the address."""
    query = [pair for pair in request.query_params.multi_items() if pair[0] != "token"]
    destination = f"{quote(request.scope['path'])}?{urlencode(query)}".removesuffix("?")
    if "token" not in request.query_params:
        return _form(request, access, destination, failed=False)
    root = request.scope.get("root_path", "")
    return RedirectResponse(f"{root}/sign-in?{urlencode({'next': destination, 'failed': 1})}", 303)


def set_cookie(response: Response, request: Request, access: Access) -> None:
    path, secure = request.scope.get("root_path") or "/", request.url.scheme == "https"
    response.set_cookie(*access.cookie, path=path, secure=secure, httponly=True)


def _form(request: Request, access: Access, destination: str, *, failed: bool) -> Response:
    has_token = bool(access.token)
    return html(
        request, "sign_in", 401, destination=destination, failed=failed, has_token=has_token
    )


async def _posted_token(request: Request) -> str:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_FORM_BYTES:
            return ""
    return parse_qs(body.decode(errors="replace")).get("token", [""])[0].strip()
