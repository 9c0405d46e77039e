"""Deploys, inferred from changes of `service.version` in each service and environment."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from loopwatch_collector.runs.summary import rfc3339
from loopwatch_collector.store.database import Row, ms
from loopwatch_collector.store.versions import version_stretches
from loopwatch_dashboards.queries.scope import QueryScope
from loopwatch_dashboards.site import Site

MAX_DEPLOYS = 50


class Deploy(Struct, frozen=True):
    """The moment when a version started to run."""

    service: str
    version: str
    at: str
    environment: str = ""
    rollback: bool = False


def deploys(site: Site, scope: QueryScope) -> list[Deploy]:
    """The latest deploys in the range, oldest first."""
    histories: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for period in version_stretches(site.stores.database, scope.service, scope.environment, scope.since, scope.end):
        histories[period["service"], period["environment"]].append(period)
    found = [
        Deploy(service, period["version"], rfc3339(ms(period["began"]) * 10**6), environment, is_rollback)
        for (service, environment), history in histories.items()
        for period, is_rollback in _changes(history)
        if scope.since <= period["began"] <= scope.until
    ]
    return sorted(found, key=lambda deploy: deploy.at)[-MAX_DEPLOYS:]


def _changes(history: list[Row]) -> Iterator[tuple[Row, bool]]:
    """Yields each deploy, and whether it is a rollback.

    A new version counts at once. A version that was seen before counts only if it keeps running after the current one
    has stopped.
    """
    current = history[0]
    first_seen = {current["version"]: current["began"]}
    for period in history[1:]:
        version = period["version"]
        if version == current["version"]:
            current = period
        elif version not in first_seen or period["ended"] > current["ended"]:
            yield period, first_seen.setdefault(version, period["began"]) < first_seen[current["version"]]
            current = period
