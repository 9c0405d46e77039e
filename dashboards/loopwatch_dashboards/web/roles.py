"""The role that each route needs. AccessMiddleware enforces it."""

from collections.abc import Callable
from typing import TypeVar

from fastapi import Request
from fastapi.routing import iter_route_contexts
from starlette.routing import Match

from loopwatch_dashboards.people import Person, Role

Endpoint = TypeVar("Endpoint")
READ_METHODS = ("GET", "HEAD")
_declared: dict[object, Role] = {}


def open_to(role: Role) -> Callable[[Endpoint], Endpoint]:
    """Declares the minimum role for a route. A POST that only reads is `@open_to("viewer")`."""

    def declare(endpoint: Endpoint) -> Endpoint:
        _declared[endpoint] = role
        return endpoint

    return declare


def person_of(request: Request) -> Person | None:
    """The authenticated user, or None on a path that needs no login."""
    person: Person | None = getattr(request.state, "person", None)
    return person


def role_needed(request: Request) -> Role:
    """By default, a viewer may read a route, and only an admin may write to it."""
    return _declared.get(endpoint_of(request), "viewer" if request.method in READ_METHODS else "admin")


def endpoint_of(request: Request) -> Callable[..., object] | None:
    for route in iter_route_contexts(request.app.routes):
        if route.matches(dict(request.scope))[0] == Match.FULL:
            return route.endpoint
    return None
