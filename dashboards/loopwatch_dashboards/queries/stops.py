"""Whether an alert's run can be stopped, and what came of asking."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from loopwatch_alerts.engine.stop_targets import Target, target_of
from loopwatch_alerts.engine.stopping import stop_that_covers
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.orders import StoredOrder
from loopwatch_collector.model.run import Run, tasks_by_trace
from loopwatch_collector.runs.summary import timestamp
from loopwatch_dashboards.site import Site

StopState = Literal["running", "asked", "stopped", "ended", "no_guard", "observes", "no_run"]
MEANINGS: dict[StopState, str] = {
    "running": "This run is still going.",
    "asked": "Its guard ends the run at its next step.",
    "stopped": "The run was stopped.",
    "ended": "This run has already ended.",
    "no_guard": "This agent has no guard, so nothing can stop its run.",
    "observes": "This agent's guard only observes, so it lets the run go on.",
    "no_run": "This alert is not about one run, so there is no run to stop.",
}
OVER_BUDGET = "Its guarded runs are ended, and new ones refused, until the window allows or you raise the limit."


class StopStatus(Struct, frozen=True):
    state: StopState
    detail: str
    can_stop: bool = False  # asking now would give a new order
    by: str | None = None
    asked_at: str | None = None
    stopped_at: str | None = None


def runs_behind(site: Site, alert: Alert) -> list[Run]:
    return site.stores.runs.load(alert.trace_ids, site.alerting.prices).runs


def target_behind(site: Site, alert: Alert, runs: Sequence[Run]) -> Target | None:
    return target_of(alert, runs, tasks_by_trace(runs), site.now)


def stop_status(site: Site, alert: Alert, target: Target | None) -> StopStatus:
    orders = site.stores.orders
    own = orders.of_alerts([alert.id])
    if not alert.trace_ids:
        is_refusing = any(each.kind == "budget" and each.expires > site.now for each in own)
        return StopStatus("no_run", OVER_BUDGET if is_refusing else MEANINGS["no_run"])
    naming = orders.naming(target.run_keys) if target else []
    covering = target and stop_that_covers([*own, *naming], alert, target, site.now)
    stop = covering or next((each for each in own if each.obeyed_at), None)
    state = _state(stop, target)
    return StopStatus(
        state,
        "Its guard has already ended this run."
        if state == "ended" and target and target.ended_by_guard
        else MEANINGS[state],
        can_stop=bool(target and not target.is_finished and not covering),
        by=stop.by if stop else None,
        asked_at=timestamp(stop.created) if stop else None,
        stopped_at=timestamp(stop.obeyed_at) if stop and stop.obeyed_at else None,
    )


def _state(stop: StoredOrder | None, target: Target | None) -> StopState:
    if stop and stop.obeyed_at:
        return "stopped"
    if stop and target and target.obeyed and target.ended_by_guard:
        return "stopped"  # the engine has yet to note it
    is_observed = stop is not None and stop.guard == "observes"
    if target is None or (target.seems_finished and not is_observed):
        return "ended"
    if is_observed or target.only_observes:
        return "observes"
    if not target.run_keys:
        return "no_guard"
    return "asked" if stop else "running"
