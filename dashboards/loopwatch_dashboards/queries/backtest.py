"""Backtests: which alerts different settings would have fired on the stored data."""

from msgspec import Struct, convert

from loopwatch_alerts.config.judging_settings import JudgingSettings
from loopwatch_alerts.engine.backtest.backtest import backtest
from loopwatch_dashboards.queries.alerts import PublicAlert
from loopwatch_dashboards.queries.scope import duration
from loopwatch_dashboards.site import Site


class BacktestReport(Struct, frozen=True):
    """The alerts that the new settings would add, remove or leave unchanged."""

    traces: int
    added: list[PublicAlert]
    removed: list[PublicAlert]
    unchanged: dict[str, int]  # by rule
    notes: list[str]
    would_stop: list[PublicAlert]  # one for each run or budget


def backtest_report(site: Site, settings: JudgingSettings, length: str) -> BacktestReport:
    now = site.now
    since = max(0, now - duration(length, "since"))
    result = backtest(site.stores, settings, since, now)
    return BacktestReport(
        traces=result.traces,
        added=[convert(alert.public(None), PublicAlert) for alert in result.added],
        removed=[convert(alert.public(site.base_url), PublicAlert) for alert in result.removed],
        unchanged=dict(result.unchanged),
        notes=result.notes,
        would_stop=[convert(alert.public(None), PublicAlert) for alert in result.stopped],
    )
