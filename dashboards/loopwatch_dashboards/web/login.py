"""Logging in and out. A login leads back to the page or the action that needed it."""

import hmac
from contextlib import suppress
from typing import Annotated
from urllib.parse import parse_qsl, urlencode, urlsplit

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from loopwatch_collector.identity.hashing import encoded
from loopwatch_collector.store.errors import StoreError
from loopwatch_dashboards.web.parameters import CurrentSite
from loopwatch_dashboards.web.rendering import render
from loopwatch_dashboards.web.roles import READ_METHODS, endpoint_of, role_needed
from loopwatch_dashboards.web.sessions import COOKIE, LIFETIME, Sessions
from loopwatch_dashboards.web.shapes import Json

router = APIRouter(include_in_schema=False)
Field = Annotated[str, Form()]


def sessions_of(request: Request) -> Sessions:
    sessions: Sessions = request.app.state.sessions
    return sessions


def local_path(wanted: str) -> str:
    """Returns `wanted` if it is a path on this server, and otherwise "/". This prevents open redirects."""
    is_local = wanted.startswith("/") and not wanted.startswith("//") and "\\" not in wanted and wanted.isprintable()
    return wanted if is_local else "/"


async def ask_to_log_in(request: Request) -> Response:
    wanted = f"{request.scope['path']}?{request.scope['query_string'].decode('latin-1')}".rstrip("?")
    if request.method in READ_METHODS:
        return RedirectResponse(f"/login?{urlencode({'next': wanted})}", 303)
    fields = (await request.body()).decode(errors="replace")
    came_from = request.headers.get("referer", "").partition("://")[2].partition("/")[2]
    # Not a redirect, which a client could take for success.
    return render(request, "login.html", status=401, next=f"/{came_from}", action=wanted, fields=fields)


@router.get("/login")
def login_page(request: Request, site: CurrentSite, next: str = "/") -> Response:
    if not site.people.everyone:
        return RedirectResponse("/", 303)
    return render(request, "login.html", next=next, action="", fields="")


@router.post("/login")
def log_in(
    request: Request, site: CurrentSite, token: Field = "", next: Field = "/", action: Field = "", fields: Field = ""
) -> Response:
    given, person = encoded(token.strip()), None
    for candidate in site.people.everyone:
        if hmac.compare_digest(given, encoded(candidate.token)):
            request.state.person = person = candidate
    if not person:
        return render(request, "login.html", status=401, next=next, action=action, fields=fields, wrong=True)
    back = local_path(next)
    response = _confirmation_page(request, local_path(action), fields, back) or RedirectResponse(back, 303)
    public = urlsplit(site.base_url)
    secure = request.url.scheme == "https" or (public.scheme == "https" and request.headers["host"] == public.netloc)
    # Lax, so that a link in Slack opens without a new login.
    response.set_cookie(
        COOKIE, sessions_of(request).begin(person), LIFETIME, httponly=True, samesite="lax", secure=secure
    )
    return response


def _confirmation_page(request: Request, action: str, fields: str, back: str) -> Response | None:
    """If a form was submitted before the login, a page that asks whether to submit it again."""
    path = action.partition("?")[0]
    tried = Request({**request.scope, "path": path})
    if not (endpoint := endpoint_of(tried)):
        return None
    # The title is the route function's name, or the path's last part if one route handles several verbs.
    name, verb = endpoint.__name__.removesuffix("_form").replace("_", " "), path.rpartition("/")[2]
    title = (name if verb.removesuffix("s") in name else verb).capitalize()
    values: Json = {"action": action, "fields": parse_qsl(fields, keep_blank_values=True), "needed": role_needed(tried)}
    return render(request, "tried.html", title=title, back=back, path=path, **values)


@router.post("/logout")
def log_out(request: Request) -> Response:
    sessions = sessions_of(request)
    if sessions.end(request.cookies.get(COOKIE, "")):
        with suppress(StoreError):  # the next logout tries again
            sessions.forget_expired()
    response = RedirectResponse("/login", 303)
    response.delete_cookie(COOKIE)
    return response
