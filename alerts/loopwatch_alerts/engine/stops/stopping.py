"""Creates stops, extends them as their runs grow, and works out what came of each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from loopwatch_alerts.config.policy import Policy
from loopwatch_alerts.engine.evaluation.verdict import Verdict
from loopwatch_alerts.engine.stops.stop_targets import StopTarget, run_key, spans_of, target_around, target_of
from loopwatch_alerts.metrics import Metrics
from loopwatch_alerts.model.alert import Alert, stable_id
from loopwatch_alerts.model.orders import PROGRESS_BEFORE_OBEYED, GuardState, StopState, StoredOrder
from loopwatch_alerts.store.orders import OrderStore
from loopwatch_collector.model.facts import SpanFacts

STOP_LIFETIME = 6 * 3600  # seconds; a run can wait long in a tool, or for an approval
OBEYED_STOP_LIFETIME = 900  # for the run's other workers
MAX_KEYS = 100
BY_A_PERSON, BY_A_RULE = "an operator stopped this run", "this run broke a rule that stops it"
Targets = Iterator[tuple[StoredOrder, StopTarget]]


def new_stop(alert: Alert, target: StopTarget, by: str, reason: str, now: float) -> StoredOrder:
    stop = StoredOrder(
        id=stable_id("stop", alert.id, *sorted(target.run_keys)),
        kind="stop",
        reason=reason,
        service=alert.service,
        keys=target.keys,
        by=by,
        alert_id=alert.id,
        created=now,
        expires=now + STOP_LIFETIME,
        guard=target.guard,
    )
    return _with_outcome(stop, target)


def _with_outcome(stop: StoredOrder, target: StopTarget) -> StoredOrder:
    """Records whether the run has gone on since a guard ended it."""
    if target.calls_since is None or not (stop.obeyed_at or target.is_ended_by_guards):
        return stop
    return replace(stop, went_on=bool(target.calls_since), may_go_on=target.may_go_on)


def stop_state(stop: StoredOrder | None, target: StopTarget | None) -> StopState:
    """The state of a run and its stop, if it has one. The target's spans may be newer than the stored stop."""
    if target is None:
        return stop.progress if stop and stop.progress in ("stopped", "not_stopped") else "ended"
    if target.is_ended_by_guards and target.calls_since:
        return "not_stopped"
    if stop and not stop.obeyed_at and target.obeyed and target.is_ended_by_guards:
        stop = replace(stop, obeyed_at=stop.created)  # the engine has not recorded it yet
    if stop and (stop.obeyed_at or stop.guard == "observes"):
        return _with_outcome(stop, target).progress
    if target.seems_finished:
        return "ended"
    state = PROGRESS_BEFORE_OBEYED[target.guard]
    return "running" if state == "asked" and not stop else state


def stop_that_covers(stops: Iterable[StoredOrder], alert: Alert, target: StopTarget, now: float) -> StoredOrder | None:
    """The stop that makes a new one needless, whichever of the run's alerts it was given for."""
    for stop in stops:
        is_pending = stop.obeyed_at is None and stop.expires > now
        names_all = bool(target.run_keys) and set(target.run_keys) <= set(stop.keys)
        if (names_all and (is_pending or stop.obeyed_at)) or (is_pending and stop.alert_id == alert.id):
            return stop
    return None


class StopTracker:
    """Updates the stops in force from newly judged spans, and creates those that rules call for."""

    def __init__(self, store: OrderStore, policy: Policy, metrics: Metrics) -> None:
        self._store, self._policy, self._metrics = store, policy, metrics

    def record(self, verdict: Verdict, changed: Sequence[Alert], now: float) -> None:
        """`changed` has the alerts that the verdict has raised or changed. It is safe to repeat after a failure."""
        firing = [alert for alert in changed if self._stopping_rule(alert)]
        spans = (span for run in verdict.runs for trace in run.traces for span in trace.spans.values())
        guarded = [span for span in spans if span.guarded_run]
        if not firing and not guarded:
            return
        before = {stop.id: stop for stop in self._store.in_force(now, "stop")}
        stops = dict(before)
        of_runs = list(_targets_of_runs(before, verdict, now))
        of_alerts = list(_targets_of_alerts(before.values(), changed, verdict, now))
        # Once obeyed, a stop still follows its own runs, but takes in no others that join its alert.
        for stop, target in (*(pair for pair in of_alerts if not pair[0].obeyed_at), *of_runs):
            stops[stop.id] = _extended(stops[stop.id], target, now)
        for mark in (span for span in guarded if span.obeyed):
            stops |= {stop.id: _acknowledged(stop, mark, now) for stop in stops.values() if _is_answered_by(stop, mark)}
        for stop, target in (*of_runs, *of_alerts):
            stops[stop.id] = _with_outcome(stops[stop.id], target)
        self._give_by_rule(firing, verdict, stops, now)
        changes = [stop for stop in stops.values() if stop != before.get(stop.id)]
        self._store.put(*changes)
        for stop in changes:
            if stop.id not in before:
                self._metrics.stop_asked(stop.service, "rule")
            elif stop.progress == "stopped" != before[stop.id].progress:
                self._metrics.run_stopped(stop.service)

    def _stopping_rule(self, alert: Alert) -> str:
        """A finding stops its run also where it has joined the alert of another rule."""
        rules = [(alert.rule, alert.tool), *((part.rule, part.tool) for part in alert.joined)]
        if alert.spares_run:
            return ""
        return next((rule for rule, tool in rules if self._policy.stops(rule, alert.service, tool)), "")

    def _give_by_rule(self, firing: list[Alert], verdict: Verdict, stops: dict[str, StoredOrder], now: float) -> None:
        """Once for each alert. A stop that is still waiting is withdrawn if its alert was a false alarm."""
        earlier = self._store.of_alerts(alert.id for alert in firing)
        had_one = {order.alert_id for order in earlier}
        disproved = {alert.id for alert in firing if alert.state == "retracted" and not alert.merged}
        for order in earlier:
            stop = stops.get(order.id)
            if stop and stop.alert_id in disproved and stop.reason == BY_A_RULE and stop.obeyed_at is None:
                stops[stop.id] = replace(stop, expires=now)
        for alert in firing:
            if alert.id in had_one or alert.state == "retracted":
                continue
            target = target_of(alert, verdict.runs, verdict.tasks, now)
            if target and not target.is_finished and not stop_that_covers(stops.values(), alert, target, now):
                stop = new_stop(alert, target, f"the rule {self._stopping_rule(alert)}", BY_A_RULE, now)
                stops[stop.id] = stop


def is_stoppable(alert: Alert, verdict: Verdict, now: float) -> bool:
    """Whether a message may offer to stop its run."""
    spans = (span for trace_id in alert.trace_ids if (task := verdict.tasks.get(trace_id)) for span in spans_of(task))
    if alert.state != "open" or not any(span.guarded_run for span in spans):
        return False
    target = target_of(alert, verdict.runs, verdict.tasks, now)
    return bool(target and target.would_obey)


def _targets_of_alerts(stops: Iterable[StoredOrder], alerts: Sequence[Alert], verdict: Verdict, now: float) -> Targets:
    by_alert = {stop.alert_id: stop for stop in stops}
    for alert in alerts:
        if alert.id in by_alert and (target := target_of(alert, verdict.runs, verdict.tasks, now)):
            yield by_alert[alert.id], target


def _targets_of_runs(stops: Mapping[str, StoredOrder], verdict: Verdict, now: float) -> Targets:
    """The stops that name one of the verdict's runs, each with what is now known of that run."""
    by_key = {key: stop for stop in stops.values() for key in stop.keys}
    for run in verdict.runs if by_key else ():
        for task in run.tasks:
            seeds: dict[str, list[SpanFacts]] = defaultdict(list)
            for span in {span.guarded_run: span for span in spans_of(task) if span.guarded_run}.values():
                if stop := by_key.get(run_key(span)):
                    seeds[stop.id].append(span)
            yield from ((stops[stop_id], target_around(spans, run, task, now)) for stop_id, spans in seeds.items())


def _extended(stop: StoredOrder, target: StopTarget, now: float) -> StoredOrder:
    """Adds the target's new runs. Every guard of the service is sent each change, so a new call alone makes none."""
    if stop.guard == "observes":
        return stop
    if not set(target.run_keys) <= set(stop.keys):
        stop = replace(
            stop, keys=tuple(dict.fromkeys((*target.keys, *stop.keys)))[:MAX_KEYS], expires=now + STOP_LIFETIME
        )
    if stop.obeyed_at:
        return stop
    return replace(
        stop,
        guard=target.guard,
        expires=now + STOP_LIFETIME if stop.expires - now < STOP_LIFETIME / 2 else stop.expires,
    )


def _is_answered_by(stop: StoredOrder, mark: SpanFacts) -> bool:
    """A guard reports only one order as obeyed, even where two name its run."""
    return stop.obeyed_at is None and (mark.obeyed == stop.id or run_key(mark) in stop.keys)


def _acknowledged(stop: StoredOrder, mark: SpanFacts, now: float) -> StoredOrder:
    """The stop after a guard's span has said that it ended the run, or that it only observes."""
    if mark.guard != "stopped":
        return replace(stop, guard="observes")
    keys = tuple(dict.fromkeys((run_key(mark), *stop.keys)))
    at = max(mark.received, stop.created)
    guard: GuardState = "tools_only" if stop.guard == "tools_only" else "enforces"
    return replace(stop, keys=keys, guard=guard, obeyed_at=at, expires=now + OBEYED_STOP_LIFETIME)
