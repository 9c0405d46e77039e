"""Loopwatch itself: its health, engine and storage."""

from typing import Literal

from msgspec import Struct, convert

from loopwatch_alerts.model.durations import FOR_PEOPLE
from loopwatch_collector.runs.summary import timestamp
from loopwatch_dashboards.queries.channels import ChannelRow, channel_rows
from loopwatch_dashboards.queries.rules import RuleRow, Settings, rules_in_force
from loopwatch_dashboards.queries.silences import SilenceRow, silences_in_force
from loopwatch_dashboards.site import Site


class Health(Struct, frozen=True):
    status: Literal["ok", "unhealthy"]
    problems: list[str]


class Engine(Struct, frozen=True):
    in_this_process: bool
    lag_seconds: float


class InternalError(Struct, frozen=True):
    task: str
    error: str
    count: int
    last_at: str | None


class TableSize(Struct, frozen=True):
    table: str
    rows: int
    bytes: int


class Storage(Struct, frozen=True):
    kind: Literal["embedded", "server"]
    free_bytes: float | None
    content_days: float
    facts_days: float
    max_bytes: float | None  # retention.max_gb
    content_cut_at: str | None  # what was received before this was deleted early, to stay within it
    facts_cut_at: str | None
    is_over_limit: bool
    tables: list[TableSize]


class SettingsFile(Struct, frozen=True):
    applied_at: str | None
    refusal: str | None  # why the file as it is now is not in force
    need_restart: list[str]


class Status(Struct, frozen=True):
    problems: list[str]
    engine: Engine
    settings: SettingsFile
    internal_errors: list[InternalError]
    rules: list[RuleRow]
    overrides: dict[str, dict[str, Settings]]  # for "services" and "tools", by name
    routes: list[Settings]
    storage: Storage
    channels: list[ChannelRow]
    silences: list[SilenceRow]


def health_of(site: Site) -> Health:
    problems = site.alerting.problems()
    return Health("unhealthy" if problems else "ok", problems)


def metrics_of(site: Site) -> bytes:
    """In Prometheus's text format."""
    return site.alerting.metrics.exposition()


def span_count(site: Site) -> int:
    return site.stores.spans.count()


def has_spans(site: Site) -> bool:
    return not site.stores.spans.is_empty()


def status_of(site: Site) -> Status:
    alerting, folder, limit = site.alerting, site.stores.database.folder, site.size_limit
    return Status(
        problems=alerting.problems(),
        engine=Engine(alerting.judges, round(alerting.lag(), 3)),
        settings=SettingsFile(timestamp(site.reloads.applied_at), site.reloads.refusal, [*site.reloads.need_restart]),
        internal_errors=[
            InternalError(task, each.error, each.count, timestamp(each.at))
            for task, each in sorted(alerting.errors.of_last_day().items())
        ],
        rules=rules_in_force(site),
        overrides=alerting.setup.settings.model_dump(
            mode="json", include={"services", "tools"}, exclude_unset=True, context=FOR_PEOPLE
        ),
        routes=[route.model_dump(exclude_unset=True) for route in alerting.setup.routes],
        storage=Storage(
            kind="embedded" if folder else "server",
            free_bytes=folder.free_mb() * 2**20 if folder else None,
            content_days=site.content_days if site.stores_content else 0,
            facts_days=site.facts_days,
            max_bytes=limit.max_bytes if limit.max_gb else None,
            content_cut_at=timestamp(limit.cut_at("content")),
            facts_cut_at=timestamp(limit.cut_at("facts")),
            is_over_limit=limit.is_exceeded,
            tables=convert(site.stores.upkeep.sizes(), list[TableSize]),
        ),
        channels=channel_rows(site),
        silences=silences_in_force(site),
    )
