"""Answers as JSON, or as pages through Jinja with everything escaped."""

from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from msgspec import Struct, to_builtins
from msgspec.structs import asdict

from loopwatch_collector.identity.jsontext import printable
from loopwatch_dashboards.web.formats import FILTERS
from loopwatch_dashboards.web.roles import person_of
from loopwatch_dashboards.web.shapes import Json

TIME_PARAMETERS = ("range", "from", "to")
SHARED_PARAMETERS = (*TIME_PARAMETERS, "service", "environment")  # kept in links between pages
OUTCOME_PARAMETERS = ("acted", "row", "seen", "left")  # tell a page of the action before it, and stay out of its links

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


def with_outcome(back: str, **outcome: object) -> str:
    parts = urlsplit(back)
    return parts._replace(query=urlencode(dict(parse_qsl(parts.query)) | outcome)).geturl()


def merge_query(query: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Applies `changes` to a query. A new `range`, `from` or `to` replaces all three."""
    kept = (
        {name: value for name, value in query.items() if name not in TIME_PARAMETERS}
        if changes.keys() & TIME_PARAMETERS
        else query
    )
    return kept | changes


def as_json(answer: Struct | Json) -> Json:
    document: Json = to_builtins(answer)
    return document


def render(request: Request, template: str, /, *answers: Struct, status: int = 200, **values: Any) -> Response:
    """Renders a page. The template gets each field of each of the `answers` as a variable."""
    query = {name: value for name, value in request.query_params.items() if name not in OUTCOME_PARAMETERS}
    site = request.app.state.site
    person = person_of(request)
    shared = {name: query[name] for name in SHARED_PARAMETERS if name in query}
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
            "link": lambda path, **more: address(path, merge_query(shared, more)),
            "here": lambda **changed: address(request.url.path, merge_query(query | {"page": None}, changed)),
        }
        | {name: value for answer in answers for name, value in asdict(answer).items()}
        | values
    )
    return HTMLResponse(printable(page), status)
