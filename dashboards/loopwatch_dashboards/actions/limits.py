"""Has a service's normal learned anew."""

from loopwatch_dashboards.actions.activity import record
from loopwatch_dashboards.queries.errors import NotFound
from loopwatch_dashboards.queries.limits import known_places
from loopwatch_dashboards.site import Site


def learn_anew(site: Site, service: str, environment: str, who: str) -> None:
    place = service, environment
    if place not in known_places(site, site.stores.normals.some([place])):
        raise NotFound("There is no such service in that environment.")
    site.stores.normals.restart(service, environment, site.now)
    record(site, who, "had the limits learned anew", service)
