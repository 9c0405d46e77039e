"""The status of Loopwatch itself: its health, engine, settings and storage."""

from typing import Literal

from msgspec import Struct, convert

from loopwatch_alerts.model.durations import FOR_PEOPLE
from loopwatch_collector.runs.summary import timestamp
from loopwatch_dashboards.queries.channels import ChannelRow, channel_rows
from loopwatch_dashboards.queries.limits import ServiceLimits, page_of_limits
from loopwatch_dashboards.queries.rules import RuleRow, Settings, rules_in_force
from loopwatch_dashboards.queries.silences import SilenceRow, silences_in_force
from loopwatch_dashboards.site import Site

MAX_LIMITS = 20  # services; the rest have a page of their own


class HealthReport(Struct, frozen=True):
    """The body of /healthz."""

    status: Literal["ok", "unhealthy"]
    problems: list[str]


class EngineStatus(Struct, frozen=True):
    """Whether this server runs the engine, and how far behind the engine is."""

    in_this_process: bool
    lag_seconds: float


class InternalErrorRow(Struct, frozen=True):
    """A bug that Loopwatch hit in the last day, by the task that it was doing."""

    task: str
    error: str
    count: int
    last_at: str | None


class TableSize(Struct, frozen=True):
    table: str
    rows: int
    bytes: int


class StorageStatus(Struct, frozen=True):
    """The store's size and retention."""

    kind: Literal["embedded", "server"]
    free_bytes: float | None
    content_days: float
    facts_days: float
    max_bytes: float | None  # retention.max_gb
    content_cut_at: str | None  # content received before this was deleted early, to stay within max_gb
    facts_cut_at: str | None
    is_over_limit: bool
    tables: list[TableSize]


class SettingsStatus(Struct, frozen=True):
    """The result of the latest attempt to reload the settings file."""

    applied_at: str | None
    refusal: str | None  # why the current file could not be applied
    need_restart: list[str]


class ServerStatus(Struct, frozen=True):
    """Everything that the Status page shows."""

    problems: list[str]
    engine: EngineStatus
    settings: SettingsStatus
    internal_errors: list[InternalErrorRow]
    rules: list[RuleRow]
    limits: list[ServiceLimits]
    limit_count: int
    overrides: dict[str, dict[str, Settings]]  # for "services" and "tools", by name
    routes: list[Settings]
    storage: StorageStatus
    channels: list[ChannelRow]
    silences: list[SilenceRow]


def health_of(site: Site) -> HealthReport:
    problems = site.alerting.problems()
    return HealthReport("unhealthy" if problems else "ok", problems)


def metrics_of(site: Site) -> bytes:
    """In Prometheus's text format."""
    return site.alerting.metrics.exposition()


def span_count(site: Site) -> int:
    return site.stores.spans.count()


def has_spans(site: Site) -> bool:
    return not site.stores.spans.is_empty()


def status_of(site: Site) -> ServerStatus:
    alerting, folder, limit = site.alerting, site.stores.database.folder, site.size_limit
    on_runs = page_of_limits(site, limit=MAX_LIMITS)
    return ServerStatus(
        problems=alerting.problems(),
        engine=EngineStatus(alerting.judges, round(alerting.lag(), 3)),
        settings=SettingsStatus(timestamp(site.reloads.applied_at), site.reloads.refusal, [*site.reloads.need_restart]),
        internal_errors=[
            InternalErrorRow(task, bug.error, bug.count, timestamp(bug.at))
            for task, bug in sorted(alerting.errors.of_last_day().items())
        ],
        rules=rules_in_force(site),
        limits=on_runs.limits,
        limit_count=on_runs.limit_count,
        overrides=alerting.setup.settings.model_dump(
            mode="json", include={"services", "tools"}, exclude_unset=True, context=FOR_PEOPLE
        ),
        routes=[route.model_dump(exclude_unset=True) for route in alerting.setup.routes],
        storage=StorageStatus(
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
