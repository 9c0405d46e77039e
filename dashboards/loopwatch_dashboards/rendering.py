"""Jinja, with everything escaped."""

from typing import Any
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from loopwatch_collector.identity.jsontext import printable
from loopwatch_dashboards.formats import FILTERS

SHARED = ("range", "service", "environment")  # these follow the reader from page to page

_jinja = Environment(
    loader=PackageLoader("loopwatch_dashboards"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_jinja.filters.update(FILTERS)


def address(path: str, query: dict[str, Any]) -> str:
    return f"{path}?{urlencode({name: value for name, value in query.items() if value})}".rstrip("?")


def render(request: Request, template: str, status: int = 200, /, **values: Any) -> Response:
    query, site = dict(request.query_params), request.app.state.site
    shared = {name: query[name] for name in SHARED if name in query}
    page = _jinja.get_template(template).render(
        {
            "path": request.url.path,
            "query": query,
            "now": site.now,
            "has_login": site.admin_token is not None,
            "link": lambda path, **more: address(path, shared | more),
            "here": lambda **changed: address(request.url.path, query | {"page": None} | changed),
        }
        | values
    )
    return HTMLResponse(printable(page), status)
