"""Authentication and authorization for every HTTP request.

OTLP's receiver checks the ingest token itself, since gRPC shares that check.
"""

from collections.abc import Mapping
from urllib.parse import urlsplit

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loopwatch_collector.ingest import http as otlp
from loopwatch_collector.ingest.receiver import has_token
from loopwatch_collector.model.orders import ORDERS_PATH
from loopwatch_collector.otlp.batch import MAX_REQUEST_BYTES
from loopwatch_collector.otlp.span_list import IMPORT_PATH
from loopwatch_collector.store.errors import StoreError
from loopwatch_dashboards.people import THE_ADMIN, Person
from loopwatch_dashboards.site import Site
from loopwatch_dashboards.web.failures import error_response
from loopwatch_dashboards.web.login import ask_to_log_in, sessions_of
from loopwatch_dashboards.web.roles import READ_METHODS, role_needed
from loopwatch_dashboards.web.sessions import COOKIE

MAX_BODY_BYTES = 2**20  # for every request except those that carry spans
MCP_PATH = "/mcp"
PUBLIC_PATHS = ("/healthz", "/login", "/logout")
LOCAL_ADMIN = Person(THE_ADMIN, "admin", token="")  # every visitor, when no tokens are configured
FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data", "")
SECURITY_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        b"form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
]


class AccessMiddleware:
    """Refuses requests that lack the right token, role or origin, and adds security headers to every response."""

    def __init__(self, app: ASGIApp, site: Site, otlp_headers: Mapping[str, str]) -> None:
        self._app, self._site, self._otlp_headers = app, site, otlp_headers
        self._limited_app = RequestBodyLimitMiddleware(app, MAX_BODY_BYTES)
        self._for_spans = dict.fromkeys(otlp.PATHS, app) | {
            IMPORT_PATH: RequestBodyLimitMiddleware(app, MAX_REQUEST_BYTES)
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                caching = b"no-cache" if scope["path"].startswith("/static/") else b"no-store"
                message["headers"] = [*message.get("headers", ()), *SECURITY_HEADERS, (b"cache-control", caching)]
                if scope["path"] in otlp.PATHS:  # also on refusals that the router never sees
                    MutableHeaders(scope=message).update(self._otlp_headers)
            await send(message)

        request = Request(scope, receive)
        try:
            refusal = await self._refusal(request, scope["path"])
        except StoreError as problem:  # without the store, we can't tell whether the session was logged out
            refusal = error_response(request, problem)
        app = self._for_spans.get(scope["path"], self._limited_app)
        return await (refusal or app)(scope, receive, send_with_headers)

    async def _refusal(self, request: Request, path: str) -> Response | None:
        everyone, is_ingest = self._site.people.everyone, path in otlp.PATHS
        is_ingest |= path == ORDERS_PATH and request.method in ("GET", "POST")
        if request.method == "POST" and not is_ingest and _is_misdirected(request, path):
            return otlp.wrong_path(request)
        if is_ingest and self._site.guards_ingest:
            return None
        # Without tokens, another site could reach this server by pointing its own name at loopback (DNS rebinding).
        if (is_ingest or not everyone) and not _is_loopback(request.headers.get("host", "")):
            return _error(403, "without tokens, Loopwatch answers only to localhost")
        authorization = request.headers.get("authorization", "")
        bearer = next((person for person in everyone if has_token(authorization, person.token)), None)
        # A bearer token can't be forged by another site, but MCP's specification requires the origin check anyway.
        needs_same_origin = path == MCP_PATH or (request.method not in READ_METHODS and not bearer)
        if needs_same_origin and self._is_cross_site(request):
            return _error(403, "a request from another site is refused")
        if is_ingest or path in PUBLIC_PATHS or path.startswith("/static/"):
            return None
        person = (bearer or await _logged_in(request)) if everyone else LOCAL_ADMIN
        if not person:
            if path.startswith("/api/") or path in ("/metrics", "/openapi.json", MCP_PATH):
                return _error(401, "send your token as 'Authorization: Bearer <token>'")
            return await ask_to_log_in(request)
        request.state.person = person
        if person.has_role(needed := role_needed(request)):
            return None
        return error_response(
            request, HTTPException(403, f"This needs the role {needed}, and {person.name} is a {person.role}.")
        )

    def _is_cross_site(self, request: Request) -> bool:
        if fetch_site := request.headers.get("sec-fetch-site"):
            return fetch_site not in ("same-origin", "none")
        origin = request.headers.get("origin")
        own = request.headers.get("host"), urlsplit(self._site.base_url).netloc
        return origin is not None and origin.partition("://")[2] not in own


async def _logged_in(request: Request) -> Person | None:
    cookie = request.cookies.get(COOKIE)
    return await run_in_threadpool(sessions_of(request).person_of, cookie) if cookie else None


def _is_misdirected(request: Request, path: str) -> bool:
    """Whether this looks like OTLP sent to a wrong path.

    An exporter takes a redirect or a page for success, so it must get an error.
    """
    takes_json = path.startswith("/api/") or path == MCP_PATH
    is_wrong_type = otlp.is_protobuf(request) if takes_json else otlp.media_type(request) not in FORM_TYPES
    return is_wrong_type or all(route.matches(dict(request.scope))[0] != Match.FULL for route in request.app.routes)


def _is_loopback(host: str) -> bool:
    name = host.lower().rpartition(":")[0] if host.rpartition(":")[2].isdigit() else host.lower()
    parts = name.split(".")
    return name in ("localhost", "[::1]") or (len(parts) == 4 and parts[0] == "127" and "".join(parts).isdigit())


def _error(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)
