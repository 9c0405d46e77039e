"""Who may see what. The ingest token is checked by the receiver, which gRPC shares."""

import hmac
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated
from urllib.parse import urlencode, urlsplit

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loopwatch_collector.identity.hashing import encoded
from loopwatch_collector.ingest import http as otlp
from loopwatch_collector.ingest.receiver import has_token
from loopwatch_collector.model.orders import ORDERS_PATH
from loopwatch_collector.store.errors import StoreError
from loopwatch_dashboards.site import Site
from loopwatch_dashboards.web.failures import explain
from loopwatch_dashboards.web.parameters import CurrentSite
from loopwatch_dashboards.web.rendering import render
from loopwatch_dashboards.web.sessions import COOKIE, LIFETIME, Sessions

LARGEST_BODY = 2**20  # of anything but spans
OPEN_PATHS = ("/healthz", "/login")
FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data", "")
HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        b"form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
]

router = APIRouter(include_in_schema=False)


class Gate:
    def __init__(self, app: ASGIApp, site: Site, otlp_headers: Mapping[str, str]) -> None:
        self._app, self._site, self._otlp_headers = app, site, otlp_headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                caching = b"no-cache" if scope["path"].startswith("/static/") else b"no-store"
                message["headers"] = [*message.get("headers", ()), *HEADERS, (b"cache-control", caching)]
                if scope["path"] in otlp.PATHS:  # also on refusals that the router never sees
                    MutableHeaders(scope=message).update(self._otlp_headers)
            await send(message)

        request = Request(scope)
        try:
            refusal = await self._refusal(request, scope["path"])
        except StoreError as problem:  # without the store, a session that has ended looks like any other
            refusal = explain(request, problem)
        return await (refusal or self._app)(scope, receive, send_with_headers)

    async def _refusal(self, request: Request, path: str) -> Response | None:
        token, is_ingest = self._site.admin_token, path in otlp.PATHS
        is_ingest |= path == ORDERS_PATH and request.method == "GET"
        if request.method == "POST" and not is_ingest and _is_misdirected(request, path):
            return otlp.wrong_path(request)
        if is_ingest and self._site.guards_ingest:
            return None
        # With no token, a page on another site could reach this one through a name that it points at loopback.
        if (is_ingest or not token) and not _is_loopback(request.headers.get("host", "")):
            return _error(403, "without tokens, Loopwatch answers only to localhost")
        has_bearer = token is not None and has_token(request.headers.get("authorization", ""), token)
        if request.method not in ("GET", "HEAD"):
            if not has_bearer and self._is_cross_site(request):
                return _error(403, "a request from another site is refused")
            length = request.headers.get("content-length", "0")
            if not is_ingest and ("transfer-encoding" in request.headers or int(length) > LARGEST_BODY):
                return _error(413, "the body must state its length, which may be at most 1 MiB")
        is_open = is_ingest or path in OPEN_PATHS or path.startswith("/static/")
        if not token or is_open or has_bearer or await self._is_logged_in(request):
            return None
        if path.startswith("/api/") or path in ("/metrics", "/openapi.json"):
            return _error(401, "send the admin token as 'Authorization: Bearer <token>'")
        if request.method not in ("GET", "HEAD"):  # a redirect would pass for success
            return render(request, "login.html", status=401, next="/")
        wanted = f"{path}?{request.scope['query_string'].decode('latin-1')}".rstrip("?")
        return RedirectResponse(f"/login?{urlencode({'next': wanted})}", 303)

    async def _is_logged_in(self, request: Request) -> bool:
        sessions, cookie = _sessions(request), request.cookies.get(COOKIE)
        return bool(sessions and cookie and await run_in_threadpool(sessions.is_live, cookie))

    def _is_cross_site(self, request: Request) -> bool:
        if fetch_site := request.headers.get("sec-fetch-site"):
            return fetch_site not in ("same-origin", "none")
        origin = request.headers.get("origin")
        own = request.headers.get("host"), urlsplit(self._site.base_url).netloc
        return origin is not None and origin.partition("://")[2] not in own


def _sessions(request: Request) -> Sessions | None:
    """None on a server with no admin token."""
    sessions: Sessions | None = request.app.state.sessions
    return sessions


def _is_misdirected(request: Request, path: str) -> bool:
    """An exporter with a wrong address must get a refusal: it takes a redirect or a page for success."""
    is_wrong_type = (
        otlp.is_protobuf(request) if path.startswith("/api/") else otlp.media_type(request) not in FORM_TYPES
    )
    return is_wrong_type or all(route.matches(dict(request.scope))[0] != Match.FULL for route in request.app.routes)


def _is_loopback(host: str) -> bool:
    name = host.lower().rpartition(":")[0] if host.rpartition(":")[2].isdigit() else host.lower()
    parts = name.split(".")
    return name in ("localhost", "[::1]") or (len(parts) == 4 and parts[0] == "127" and "".join(parts).isdigit())


def _error(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


def local_path(wanted: str) -> str:
    """Never another site's address."""
    is_local = wanted.startswith("/") and not wanted.startswith("//") and "\\" not in wanted and wanted.isprintable()
    return wanted if is_local else "/"


@router.get("/login")
def login_page(request: Request, site: CurrentSite, next: str = "/") -> Response:
    return render(request, "login.html", next=next) if site.admin_token else RedirectResponse("/", 303)


@router.post("/login")
def log_in(
    request: Request, site: CurrentSite, token: Annotated[str, Form()] = "", next: Annotated[str, Form()] = "/"
) -> Response:
    sessions = _sessions(request)
    if not sessions or not hmac.compare_digest(encoded(token.strip()), encoded(site.admin_token or "")):
        return render(request, "login.html", status=401, next=next, wrong=True)
    response = RedirectResponse(local_path(next), 303)
    public = urlsplit(site.base_url)
    secure = request.url.scheme == "https" or (public.scheme == "https" and request.headers["host"] == public.netloc)
    # Lax, so that a link in Slack opens without a new login.
    response.set_cookie(COOKIE, sessions.begin(), LIFETIME, httponly=True, samesite="lax", secure=secure)
    return response


@router.post("/logout")
def log_out(request: Request) -> Response:
    if sessions := _sessions(request):
        sessions.end(request.cookies.get(COOKIE, ""))
        with suppress(StoreError):  # the next logout tries again
            sessions.forget_expired()
    response = RedirectResponse("/login", 303)
    response.delete_cookie(COOKIE)
    return response
