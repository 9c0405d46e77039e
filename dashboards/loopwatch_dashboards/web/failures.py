"""Error responses: JSON for API paths, and an error page for the rest."""

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from loopwatch_collector.identity.jsontext import printable
from loopwatch_dashboards.queries.errors import Invalid, NotFound, Outdated
from loopwatch_dashboards.web.rendering import render


def error_response(request: Request, error: Exception) -> Response:
    code, detail, headers = 503, f"The store can't answer: {error}", {"Retry-After": "2"}
    if isinstance(error, HTTPException):
        code, detail, headers = error.status_code, error.detail, dict(error.headers or {})
    elif isinstance(error, Outdated):
        code, detail, headers = 409, str(error), {}
    elif isinstance(error, NotFound | Invalid):
        code, detail, headers = 404 if isinstance(error, NotFound) else 400, str(error), {}
    elif isinstance(error, RequestValidationError):
        faults = (f"{'.'.join(map(str, fault['loc'][1:]))}: {fault['msg']}" for fault in error.errors()[:5])
        code, detail, headers = 400, "; ".join(faults), {}
    if request.url.path.startswith(("/api/", "/v1/", "/metrics", "/mcp")):
        return JSONResponse({"detail": printable(detail)}, code, headers)
    typed = getattr(request.state, "typed", None)
    return render(request, "error.html", status=code, code=code, detail=detail, typed=typed)
