"""Answers as JSON, or as pages through Jinja with everything escaped."""

from typing import Any
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from msgspec import Struct, to_builtins
from msgspec.structs import asdict

from loopwatch_collector.identity.jsontext import printable
from loopwatch_dashboards.web.formats import FILTERS
from loopwatch_dashboards.web.roles import person_of
from loopwatch_dashboards.web.shapes import Json

TIMES = ("range", "from", "to")
SHARED = (*TIMES, "service", "environment")  # these follow the reader from page to page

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


def amended(query: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A link that names a time replaces the whole of the reader's."""
    kept = {name: value for name, value in query.items() if name not in TIMES} if changes.keys() & TIMES else query
    return kept | changes


def as_json(answer: Struct | Json) -> Json:
    document: Json = to_builtins(answer)
    return document


def render(request: Request, template: str, /, *answers: Struct, status: int = 200, **values: Any) -> Response:
    """The template sees each field of each answer by its name."""
    query, site = dict(request.query_params), request.app.state.site
    person = person_of(request)
    shared = {name: query[name] for name in SHARED if name in query}
    page = _jinja.get_template(template).render(
        {
            "path": request.url.path,
            "query": query,
            "now": site.now,
            "scope": getattr(request.state, "scope", None),
            "runs_kept_since": site.size_limit.cut_at("facts"),
            "has_login": bool(site.people.everyone),
            "person": person,
            "may_respond": person is not None and person.has_role("responder"),
            "link": lambda path, **more: address(path, amended(shared, more)),
            "here": lambda **changed: address(request.url.path, amended(query | {"page": None}, changed)),
        }
        | {name: value for answer in answers for name, value in asdict(answer).items()}
        | values
    )
    return HTMLResponse(printable(page), status)
