"""Stores what follows from a verdict: alerts, their deliveries, and totals."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from cachetools import LRUCache
from msgspec.structs import replace

from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.engine.evaluation.verdict import Verdict
from loopwatch_alerts.engine.lifecycle import incidents
from loopwatch_alerts.engine.lifecycle.waste import Claim, record_waste
from loopwatch_alerts.engine.stops.stopping import Stopper, is_stoppable
from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.notify.outbox import Change, Outbox
from loopwatch_alerts.rules.rule import Finding
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.model.totals import TotalsRow
from loopwatch_collector.store.revisions import next_revision

WAIT_FOR_LATE_SPANS = 10
REMEMBERED_TRACES = 50_000
Held = dict[tuple[str, str, str], float]  # since when each tentative finding waits, by its rule and first span
Matched = list[tuple[Finding, Alert | None]]


@dataclass(frozen=True)
class Recorded:
    alerted: list[list[Finding]]  # for each verdict
    changed: set[str]  # ids of alerts
    judge_again: dict[str, float]  # traces with a finding that is held back, and until when


@dataclass(frozen=True, slots=True)
class _Written:
    digest: int
    counted: dict[str, float]  # the spend of each service that the metrics have had
    on_pages: dict[int, dict[str, float]]  # what each further page holds of it
    prevented_calls: int


class Recorder:
    def __init__(self, stores: Stores, outbox: Outbox, policy: Policy, metrics: Metrics, clock: Clock) -> None:
        self._stores, self._outbox, self._policy, self._metrics, self._clock = stores, outbox, policy, metrics, clock
        self._stopper = Stopper(stores.orders, policy, metrics)
        self._started = clock.now()
        self._held_since: Held = {}
        self._written: LRUCache[str, _Written] = LRUCache(REMEMBERED_TRACES)
        self._sightings: dict[tuple[str, str, str], float] = {}  # blind spots, and when each was last seen
        self.last_trouble = float("-inf")

    def follow(self, policy: Policy) -> None:
        self._policy, self._stopper = policy, Stopper(self._stores.orders, policy, self._metrics)

    def take_sightings(self) -> dict[tuple[str, str, str], float]:
        seen, self._sightings = self._sightings, {}
        return seen

    def forget(self) -> None:
        """After an erasure, a trace that is sent again is new."""
        self._written.clear()

    def record_alerts(self, verdicts: Sequence[Verdict], newer: Container[str] = ()) -> Recorded:
        """`newer` names the alerts that have changed since the verdicts' spans were read."""
        now, steady = self._clock.now(), self._clock.steady()
        every = self._stores.alerts.of_traces([trace_id for verdict in verdicts for trace_id in verdict.tasks])
        changes: dict[str, Change] = {}
        found_by: dict[str, Verdict] = {}
        alerted = []
        claims: list[Claim] = []
        held: Held = {}
        for verdict in verdicts:
            stored = [alert for alert in every if not verdict.tasks.keys().isdisjoint(alert.trace_ids)]
            matched = self._without_held(incidents.match(verdict.findings, stored), held, steady)
            alerted.append([finding for finding, _ in matched])
            found = list(incidents.alerts_of(matched, stored, verdict, self._policy, now))
            gone = list(incidents.not_found_again(matched, stored, verdict, self._policy, now))
            claims += [Claim(alert, each.wasted, verdict) for each, _, alert in found if each.wasted is not None]
            claims += [Claim(alert, (), verdict) for _, alert in gone if alert.state == "retracted"]
            updated = (incidents.updated(known, alert, now) for _, known, alert in found)
            for before, alert in filter(None, [*updated, *gone]):
                if alert.id not in newer and alert.id not in changes:
                    changes[alert.id] = before, replace(alert, is_stoppable=is_stoppable(alert, verdict, now))
                    found_by[alert.id] = verdict
        # Waste and stops go first, so that the alert's message can tell of them.
        record_waste(self._stores.waste, [each for each in claims if each.alert.id not in newer], self._metrics)
        self._stopper.record(verdicts, [(alert, found_by[alert.id]) for _, alert in changes.values()], now)
        self._outbox.record(list(changes.values()), now)
        for before, alert in changes.values():
            if before is None:
                self._metrics.alerted(alert)
                self.last_trouble = steady
        for rule, trace_id, span_id in list(self._held_since):
            if any(trace_id in verdict.tasks and verdict.covers(trace_id, span_id) for verdict in verdicts):
                del self._held_since[rule, trace_id, span_id]
        self._held_since |= held
        latest_first = sorted(held.items(), key=lambda each: each[1], reverse=True)
        again = {trace_id: since + WAIT_FOR_LATE_SPANS for (_, trace_id, _), since in latest_first}
        return Recorded(alerted, set(changes), again)

    def _without_held(self, matched: Matched, held: Held, steady: float) -> Matched:
        ready = []
        for finding, known in matched:
            if finding.tentative and (known is None or known.state == "retracted"):
                first = finding.evidence[0]
                since = self._held_since.get(key := (finding.rule, first.trace_id, first.span_id), steady)
                if steady - since < WAIT_FOR_LATE_SPANS:
                    held[key] = since
                    continue
            ready.append((finding, known))
        return ready

    def write_totals(self, rows: Sequence[TotalsRow], new_since: Mapping[str, float]) -> None:
        """`new_since` says when the first span of each trace that had not been judged was received."""
        self._started = min(self._started, self._clock.now())
        sums = [(row, hash(row), self._written.get(row.trace_id)) for row in rows if not row.page]
        changed = [(row, digest, known) for row, digest, known in sums if not known or known.digest != digest]
        pages = [row for row in rows if row.page]
        revision = next_revision()
        self._stores.totals.write([replace(row, revision=revision) for row in (*(each[0] for each in changed), *pages)])
        paged: dict[str, list[TotalsRow]] = defaultdict(list)
        for page in pages:
            paged[page.trace_id].append(page)
        for row, digest, known in sums:
            if known and known.digest == digest and row.trace_id not in paged:
                continue
            since = max(new_since.get(row.trace_id, float("inf")), self._started)
            self._written[row.trace_id] = self._count(row, paged.get(row.trace_id, ()), digest, known, since)
            for seen in row.sightings:
                self._sightings[seen.service, seen.kind, seen.detail] = self._clock.steady()

    def _count(
        self, row: TotalsRow, pages: Sequence[TotalsRow], digest: int, known: _Written | None, since: float
    ) -> _Written:
        """Adds to the metrics what is new. Of a trace that is not remembered, that is what came from `since` on."""
        on_pages = (known.on_pages if known else {}) | {page.page: _spend([page]) for page in pages}
        spent = _spend([row])
        for on_page in on_pages.values():
            for service, usd in on_page.items():
                spent[service] += usd
        new = {} if known else _spend([row, *pages], since)
        counted = (
            dict(known.counted) if known else {service: usd - new.get(service, 0) for service, usd in spent.items()}
        )
        for service, usd in spent.items():
            self._metrics.grew(service, round(usd - counted.get(service, 0), 12), 0)
            counted[service] = max(usd, counted.get(service, 0))
        self._metrics.grew(row.service, 0, row.prevented_calls - (known.prevented_calls if known else 0))
        return _Written(digest, counted, on_pages, row.prevented_calls)


def _spend(pages: Sequence[TotalsRow], since: float = 0) -> dict[str, float]:
    by_service: dict[str, float] = defaultdict(float)
    for page in pages:
        for call in page.models:
            if call.received_ms / 1000 >= since - 0.001:
                by_service[call.service] += call.cost_usd
    return by_service
