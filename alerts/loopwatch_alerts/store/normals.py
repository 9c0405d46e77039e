"""The stored normals, and the times from which people have had them learned anew."""

import json
from collections.abc import Callable, Iterable, Sequence

from loopwatch_alerts.model.normals import Normals, ServiceNormals
from loopwatch_alerts.store.notes import Notes
from loopwatch_collector.store.cost_profiles import Place
from loopwatch_collector.store.database import Database


class NormalStore:
    def __init__(self, database: Database) -> None:
        self._normals = Notes(database, "normal", ServiceNormals)
        self._restarts = Notes(database, "normal_restart", float)

    def all(self) -> Normals:
        return Normals(self._normals.all().values())

    def places(self) -> set[Place]:
        return {tuple(json.loads(key)) for key in self._normals.keys()}  # noqa: SIM118 - not a dict

    def some(self, places: Iterable[Place]) -> Normals:
        return Normals(self._normals.some(map(json.dumps, places)).values())

    def put(self, changed: Sequence[ServiceNormals], now: float) -> None:
        self._normals.put_all({json.dumps([each.service, each.environment]): each for each in changed}, now)

    def restart(self, service: str, environment: str, now: float) -> None:
        """From now on, only the runs that begin later count for the service's normal."""
        self._restarts.put(json.dumps([service, environment]), now, now)

    def restarts(self) -> dict[Place, float]:
        return {tuple(json.loads(key)): at for key, at in self._restarts.all().items()}

    def erase(self, is_erased: Callable[[str], bool]) -> None:
        """Takes a test of a service's name."""
        for notes in (self._normals, self._restarts):
            notes.erase([key for key in notes.keys() if is_erased(json.loads(key)[0])])  # noqa: SIM118 - not a dict

    def expire(self, cutoff: float) -> None:
        self._normals.expire(cutoff)
        self._restarts.expire(cutoff)
