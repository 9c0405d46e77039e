"""The two versions, or the two stretches of time, that a cost regression is about."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import asdict

from loopwatch_alerts.model.alert import Alert
from loopwatch_alerts.model.normals import MIN_RUNS, WEEK
from loopwatch_alerts.rules.cost_regression import HOUR, RULE
from loopwatch_collector.store.browsing import TraceFilter
from loopwatch_collector.store.database import Row
from loopwatch_collector.store.run_costs import stages
from loopwatch_dashboards.queries.run_costs import ExampleRun, RunFigures, run_figures
from loopwatch_dashboards.site import Site


class ComparedRuns(RunFigures, frozen=True):
    """One side of a comparison. Runs with a loop are left out, as the rule leaves them out."""

    model: str  # the one that cost most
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
    restart = site.stores.normals.restarts().get((alert.service, alert.environment), 0)
    since = max(alert.created - WEEK, restart if restart < alert.created else 0)
    until = site.now if alert.state == "open" else alert.updated
    place = TraceFilter(since, alert.service, alert.environment, until)
    rows = stages(site.stores.database, place, until)
    if rows and all(row["version"] == alert.version or row["first"] > alert.created for row in rows):
        # With one version, the rule compared the last hour, or the second half of a young service's time.
        latest = min(alert.created, max(row["last"] for row in rows))
        rows = stages(site.stores.database, place, latest - min(HOUR, (latest - rows[0]["first"]) / 2))
    by_agent: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        by_agent[row["agent"]].append(row)
    pairs = {agent: pair for agent, of_agent in by_agent.items() if (pair := _pair(of_agent, alert.version))}
    named = [agent for agent in pairs if agent and len(by_agent) > 2]
    agent = max(named, key=lambda agent: _extra_usd(*pairs[agent]), default="")
    return Comparison(agent or None, *map(_compared, pairs[agent])) if agent in pairs else None


def _pair(rows: Sequence[Row], version: str) -> tuple[Row, Row] | None:
    """The version's latest runs, after those of the last stage before them that has enough."""
    at = max((index for index, row in enumerate(rows) if row["version"] == version), default=0)
    earlier = [row for row in rows[:at] if row["priced_runs"] >= MIN_RUNS]
    return (earlier[-1], rows[at]) if earlier else None


def _extra_usd(before: Row, after: Row) -> float:
    return float(after["usd"] - after["began"] * before["usd"] / before["began"])


def _compared(row: Row) -> ComparedRuns:
    return ComparedRuns(
        **asdict(run_figures(row)),
        model=row["model"],
        calls_per_run=round(row["calls"] / row["began"], 1),
        input_tokens_per_call=round(row["tokens_in"] / row["calls"]),
        output_tokens_per_call=round(row["tokens_out"] / row["calls"]),
        examples=[ExampleRun(trace_id, usd) for usd, trace_id in row["typical"]],
    )
