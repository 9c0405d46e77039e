"""The web application: OTLP, the pages and the JSON API on one port."""

from collections.abc import Callable
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from loopwatch_collector.ingest.http import OtlpRouter
from loopwatch_collector.store.errors import StoreError
from loopwatch_dashboards.assistants import route as mcp
from loopwatch_dashboards.pages import (
    activity,
    alert_tests,
    alerts,
    budgets,
    cost,
    imports,
    limits,
    operations,
    overview,
    problems,
    quieting,
    search,
    silences,
    status,
    stopping,
    tools,
    traces,
)
from loopwatch_dashboards.queries.errors import Invalid, NotFound
from loopwatch_dashboards.site import Site
from loopwatch_dashboards.web import access, login, long_poll
from loopwatch_dashboards.web.failures import error_response
from loopwatch_dashboards.web.sessions import Sessions


def build_app(site: Site, otlp: OtlpRouter, admits_agent: Callable[[str], bool]) -> FastAPI:
    """`admits_agent` returns whether an Authorization header holds the ingest token."""
    app = FastAPI(
        title="Loopwatch",
        version=version("loopwatch"),
        docs_url=None,  # these two pages load their scripts from a CDN
        redoc_url=None,
        # FastAPI's own telemetry would loop: if OTEL_* points here, each request would export another.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.site = site
    app.state.sessions = Sessions(site.stores.database, site.people)
    app.include_router(otlp)
    app.include_router(long_poll.router(site.alerting.board, admits_agent))
    app.include_router(login.router)
    app.include_router(mcp.router)
    for module in (
        overview,
        problems,
        alerts,
        stopping,
        silences,
        traces,
        tools,
        search,
        cost,
        budgets,
        status,
        limits,
        operations,
        imports,
        quieting,
        alert_tests,
        activity,
    ):
        app.include_router(module.router)
    app.mount("/static", StaticFiles(packages=[("loopwatch_dashboards", "static")]))
    app.add_middleware(access.AccessMiddleware, site=site, otlp_headers=otlp.headers)
    for kind in (HTTPException, RequestValidationError, NotFound, Invalid, StoreError):
        app.add_exception_handler(kind, error_response)
    return app
