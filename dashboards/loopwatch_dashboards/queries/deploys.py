"""When each environment of a service changed its version."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from loopwatch_collector.runs.summary import rfc3339
from loopwatch_collector.store.database import Row, ms
from loopwatch_collector.store.versions import version_stretches
from loopwatch_dashboards.queries.scope import Scope
from loopwatch_dashboards.site import Site

MAX_DEPLOYS = 50


class Deploy(Struct, frozen=True):
    service: str
    version: str
    at: str
    environment: str = ""
    rollback: bool = False


def deploys(site: Site, scope: Scope) -> list[Deploy]:
    """The latest in the range, oldest first."""
    histories: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for stretch in version_stretches(site.stores.database, scope.service, scope.environment, scope.since, scope.end):
        histories[stretch["service"], stretch["environment"]].append(stretch)
    found = [
        Deploy(service, stretch["version"], rfc3339(ms(stretch["began"]) * 10**6), environment, is_rollback)
        for (service, environment), history in histories.items()
        for stretch, is_rollback in _changes(history)
        if scope.since <= stretch["began"] <= scope.until
    ]
    return sorted(found, key=lambda deploy: deploy.at)[-MAX_DEPLOYS:]


def _changes(history: list[Row]) -> Iterator[tuple[Row, bool]]:
    """A new version counts at once. A known one counts if it comes back and outlasts the one that was deployed last."""
    current = history[0]
    first_seen = {current["version"]: current["began"]}
    for stretch in history[1:]:
        version = stretch["version"]
        if version == current["version"]:
            current = stretch
        elif version not in first_seen or stretch["ended"] > current["ended"]:
            yield stretch, first_seen.setdefault(version, stretch["began"]) < first_seen[current["version"]]
            current = stretch
