"""The role that each route needs. The gate enforces it."""

from collections.abc import Callable
from typing import TypeVar

from fastapi import Request
from fastapi.routing import iter_route_contexts
from starlette.routing import Match

from loopwatch_dashboards.people import Person, Role

Endpoint = TypeVar("Endpoint")
READING = ("GET", "HEAD")
_declared: dict[object, Role] = {}


def open_to(role: Role) -> Callable[[Endpoint], Endpoint]:
    """Declares the least role for a route. A POST that only reads is `@open_to("viewer")`."""

    def declare(endpoint: Endpoint) -> Endpoint:
        _declared[endpoint] = role
        return endpoint

    return declare


def person_of(request: Request) -> Person | None:
    """Whom the gate let in. None where no login is needed."""
    person: Person | None = getattr(request.state, "person", None)
    return person


def role_needed(request: Request) -> Role:
    """Where a route declares nothing, anyone may read it and only an admin may do more."""
    return _declared.get(endpoint_of(request), "viewer" if request.method in READING else "admin")


def endpoint_of(request: Request) -> Callable[..., object] | None:
    for route in iter_route_contexts(request.app.routes):
        if route.matches(dict(request.scope))[0] == Match.FULL:
            return route.endpoint
    return None
