"""Finds the problems whose messages may be out of date.

It compares the store with what each message was made from, so no crash or other server can make an update go missing.
"""

from collections.abc import Collection
from typing import NamedTuple

from loopwatch_alerts.model.alert import stable_id
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.model.threads import Fingerprint
from loopwatch_alerts.notify.threads.situation import SituationReader, silence_of
from loopwatch_alerts.store.stores import Stores


class Latest(NamedTuple):
    """A problem's fingerprint, and the id of its latest alert."""

    fingerprint: Fingerprint = Fingerprint()
    alert_id: str = ""


class Changes:
    def __init__(self, stores: Stores, reader: SituationReader, clock: Clock) -> None:
        self._stores, self._reader, self._clock = stores, reader, clock
        self._version: object = None

    def if_any(self, problem_ids: Collection[str]) -> dict[str, Latest] | None:
        """None if nothing has changed since the last call. On an embedded store, finding that out takes no query."""
        version = self._stores.threads.problems_version(), self._reader.silences(), self._reader.pauses()
        if version == self._version:
            return None
        found, self._version = self.of(problem_ids), version
        return found

    def of(self, problem_ids: Collection[str]) -> dict[str, Latest]:
        revisions = self._stores.threads.revisions(problem_ids)
        silences, pauses, now = self._reader.silences(), self._reader.pauses(), self._clock.now()
        ids = [each.latest_alert_id for each in revisions.values()] if silences or pauses else []
        alerts, found = self._stores.alerts.by_id(ids), dict.fromkeys(problem_ids, Latest())
        for problem_id, (of_alerts, of_history, alert_id) in revisions.items():
            alert = alerts.get(alert_id)
            held = (silence_of(alert, silences, now), pauses.get(alert.service)) if alert else (None, None)
            found[problem_id] = Latest(Fingerprint(of_alerts, stable_id(of_history, held)), alert_id)
        return found
