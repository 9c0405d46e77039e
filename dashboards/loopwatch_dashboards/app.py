"""The web application: OTLP, the pages and the JSON API on one port."""

from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from loopwatch_collector.jsontext import printable
from loopwatch_collector.store.errors import StoreError
from loopwatch_dashboards import access
from loopwatch_dashboards.pages import alerts, cost, operations, overview, silences, status, tools, traces
from loopwatch_dashboards.rendering import render
from loopwatch_dashboards.site import Site


def build_app(site: Site, otlp: APIRouter) -> FastAPI:
    app = FastAPI(
        title="Loopwatch",
        version=version("loopwatch"),
        docs_url=None,  # these two pages load their scripts from a CDN
        redoc_url=None,
        # FastAPI would trace each request, and where OTEL_* points here, export that in a request of its own.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.site = site
    app.include_router(otlp)
    app.include_router(access.router)
    for module in (overview, alerts, silences, traces, tools, cost, status, operations):
        app.include_router(module.router)
    app.mount("/static", StaticFiles(packages=[("loopwatch_dashboards", "static")]))
    app.add_middleware(access.Gate, site=site)
    for kind in (HTTPException, RequestValidationError, StoreError):
        app.add_exception_handler(kind, _explain)
    return app


def _explain(request: Request, error: Exception) -> Response:
    code, detail, headers = 503, f"The store can't answer: {error}", {"Retry-After": "2"}
    if isinstance(error, HTTPException):
        code, detail, headers = error.status_code, error.detail, dict(error.headers or {})
    elif isinstance(error, RequestValidationError):
        faults = (f"{'.'.join(map(str, each['loc'][1:]))}: {each['msg']}" for each in error.errors()[:5])
        code, detail, headers = 400, "; ".join(faults), {}
    if request.url.path.startswith(("/api/", "/v1/", "/metrics")):
        return JSONResponse({"detail": printable(detail)}, code, headers)
    return render(request, "error.html", code, code=code, detail=detail)
