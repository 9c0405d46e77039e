"""The two versions, or the two stretches of time, that a cost regression is about."""

from operator import attrgetter

from msgspec import Struct

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.normals import WEEK
from loopwatch_alerts.patterns.overspend import hit_rate
from loopwatch_alerts.rules.cost_regression import RULE, Step, steps_of
from loopwatch_collector.model.cost_profile import CostProfile
from loopwatch_collector.runs.summary import timestamp
from loopwatch_collector.store.run_costs import typical_runs
from loopwatch_dashboards.queries.run_costs import ExampleRun, RunFigures
from loopwatch_dashboards.site import Site


class ComparedRuns(RunFigures, frozen=True):
    """One side of a comparison. Loops and lone runaways are left out, as the rule leaves them out."""

    model: str  # the most called
    calls_per_run: float
    input_tokens_per_call: float
    output_tokens_per_call: float
    examples: list[ExampleRun]  # typical ones, with their cost


class Comparison(Struct, frozen=True):
    agent: str | None  # the root agent whose runs rose most, where the service has several
    before: ComparedRuns
    after: ComparedRuns


def comparison_of(site: Site, alert: Alert) -> Comparison | None:
    """None for other rules, and once the runs have expired."""
    if alert.rule != RULE.name:
        return None
    step = _step_at(site, alert, site.now if alert.state == "open" else alert.updated)
    if not step or step.stage.is_recent:  # the last hour moves on, and the one that matters is that of the alert
        step = _step_at(site, alert, alert.created)
    return step and Comparison(step.stage.agent or None, _compared(site, step.before), _compared(site, step.stage))


def _step_at(site: Site, alert: Alert, at: float) -> Step | None:
    restarts = {place: since for place, since in site.stores.normals.restarts().items() if since < alert.created}
    stages = site.stores.cost_profiles.by_stage(alert.created - WEEK, at, restarts, [alert.service])
    own = (s for s in steps_of(stages) if (s.stage.environment, s.stage.version) == (alert.environment, alert.version))
    return max(own, key=attrgetter("extra_usd"), default=None)


def _compared(site: Site, stage: CostProfile) -> ComparedRuns:
    total = stage.total
    return ComparedRuns(
        stage.version,
        stage.runs,
        stage.unpriced_runs,
        stage.usd.median,
        stage.usd.p95,
        hit_rate(total),
        timestamp(stage.first),
        timestamp(stage.last),
        model=total.models[0][0],
        calls_per_run=round(total.calls / stage.runs, 1),
        input_tokens_per_call=round(total.input_tokens / total.calls),
        output_tokens_per_call=round(total.output_tokens / total.calls),
        examples=[ExampleRun(**row) for row in typical_runs(site.stores.database, stage)],
    )
