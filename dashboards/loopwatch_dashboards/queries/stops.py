"""Whether an alert's run can be stopped, and what came of asking."""

from collections.abc import Sequence

from msgspec import Struct

from loopwatch_alerts.engine.stops.stop_targets import CallsSince, StopTarget, target_of
from loopwatch_alerts.engine.stops.stopping import stop_state, stop_that_covers
from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.amounts import dollars, plural
from loopwatch_alerts.model.orders import StopState, StoredOrder
from loopwatch_collector.model.run import Run, tasks_by_trace
from loopwatch_collector.runs.summary import timestamp
from loopwatch_dashboards.queries.guard_advice import GuardAdvice, advice_for
from loopwatch_dashboards.queries.pauses import obeys_orders
from loopwatch_dashboards.site import Site

MEANINGS: dict[StopState, str] = {
    "running": "This run is still going.",
    "asked": "Its guard ends the run at its next step.",
    "stopped": "The run was stopped.",
    "not_stopped": "The run went on after its guard had ended it.",
    "ended": "This run has already ended.",
    "no_guard": "This agent has no guard, so nothing can stop its run.",
    "observes": "This agent's guard only observes, so it lets the run go on.",
    "not_listening": "This agent's guard can't hear this server, so nothing can stop its run.",
    "no_run": "This alert is not about one run, so there is no run to stop.",
}
STOP_OBSERVING = "Take observe=True out of its Guard(…)."
OVER_BUDGET = "Its guarded runs are ended, and new ones refused, until its spend is back within the limit."
BUDGET_IGNORED = (
    "No guard of this service is known to obey orders, and without one nothing holds it to the limit. "
    "A guard ends its runs, and refuses new ones."
)


class StopStatus(Struct, frozen=True):
    """Whether an alert's run can be stopped, and the result of any stop so far."""

    state: StopState
    detail: str
    can_stop: bool = False  # a guard would act on a stop that was asked for now
    by: str | None = None
    asked_at: str | None = None
    stopped_at: str | None = None
    fix: str | None = None
    fix_lines: str | None = None  # the code or settings to add
    calls_since: CallsSince | None = None  # only of a run that was not stopped


def runs_behind(site: Site, alert: Alert) -> list[Run]:
    return site.stores.runs.load(alert.trace_ids, site.alerting.setup.prices).runs


def target_behind(site: Site, alert: Alert, runs: Sequence[Run]) -> StopTarget | None:
    return target_of(alert, runs, tasks_by_trace(runs), site.now)


def covering_stop(site: Site, alert: Alert, target: StopTarget) -> StoredOrder | None:
    orders = site.stores.orders
    return stop_that_covers([*orders.of_alerts([alert.id]), *orders.naming(target.run_keys)], alert, target, site.now)


def stop_status(site: Site, alert: Alert, runs: Sequence[Run], target: StopTarget | None) -> StopStatus:
    if not alert.trace_ids:
        return StopStatus("no_run", _without_run(site, alert))
    covering = covering_stop(site, alert, target) if target else None
    stop = covering or next((order for order in site.stores.orders.of_alerts([alert.id]) if order.obeyed_at), None)
    state = stop_state(stop, target)
    can_stop = bool(target and target.would_obey and not covering)
    fix, fix_lines = _fix(state, target, advice_for(alert, runs))
    return StopStatus(
        state,
        _detail(state, target),
        can_stop,
        by=stop.by if stop else None,
        asked_at=timestamp(stop.created) if stop else None,
        stopped_at=timestamp(stop.obeyed_at) if stop and stop.obeyed_at and state == "stopped" else None,
        fix=fix,
        fix_lines=fix_lines,
        calls_since=target.calls_since if target and state == "not_stopped" else None,
    )


def _fix(state: StopState, target: StopTarget | None, advice: GuardAdvice) -> tuple[str | None, str | None]:
    """What to do, and the lines for it."""
    if state == "no_guard":
        return advice.add_guard, advice.lines
    if state == "not_stopped" and target and target.is_ended_by_guards:
        return f"The guard must also refuse model calls. {advice.add_guard}", advice.lines
    return {"observes": STOP_OBSERVING, "not_listening": advice.reach_server}.get(state), None


def _detail(state: StopState, target: StopTarget | None) -> str:
    if target is None:
        return MEANINGS[state]
    if state == "not_stopped" and (since := target.calls_since):
        counts = (since.model_calls, "model call"), (since.tool_calls, "tool call")
        calls = " and ".join(plural(count, kind) for count, kind in counts if count)
        spent = "" if since.cost_usd is None else f", and spent {dollars(since.cost_usd)}"
        now = "It has ended since." if target.seems_finished else "It is still going."
        return f"After its guard tried to end it, the run made {calls}{spent}. {now}"
    if state == "asked" and target.guard == "tools_only":
        step = "has refused a tool call" if target.may_go_on else "refuses the next tool call"
        return f"Its guard {step}. It doesn't see model calls, so the run may still go on."
    if state == "ended" and target.is_ended_by_guards:
        return "Its guard has already ended this run."
    return MEANINGS[state]


def _without_run(site: Site, alert: Alert) -> str:
    orders = site.stores.orders.of_alerts([alert.id])
    if not any(order.kind == "budget" and order.expires > site.now for order in orders):
        return MEANINGS["no_run"]
    return OVER_BUDGET if obeys_orders(site)(alert.service) else BUDGET_IGNORED
