"""Puts the parts of a server together from its settings."""

from contextlib import ExitStack

from fastapi import FastAPI
from pydantic import SecretStr

from loopwatch.config.settings import CHANNEL_VARIABLES, Settings
from loopwatch.errors import UserError
from loopwatch_alerts.engine.intake.stamps import Stamps
from loopwatch_alerts.engine.runtime.alerting import Alerting
from loopwatch_alerts.engine.runtime.migrating import prepare_store
from loopwatch_alerts.engine.runtime.retention import KeptDays
from loopwatch_alerts.engine.runtime.setup import ActiveSettings
from loopwatch_alerts.engine.runtime.size_limit import CHECK_EVERY, SizeLimit
from loopwatch_alerts.model.clock import Clock
from loopwatch_alerts.notify.channels.channel import Channel
from loopwatch_alerts.notify.channels.settings import ChannelSettings
from loopwatch_alerts.store.stores import SCHEMAS, Stores
from loopwatch_collector.ingest import http
from loopwatch_collector.ingest.importing import SpanImporter
from loopwatch_collector.ingest.readers import RequestReader
from loopwatch_collector.ingest.receiver import Receiver
from loopwatch_collector.ingest.writer import Writer
from loopwatch_collector.redaction.masker import DEFAULT_REDACTION, Masker
from loopwatch_collector.store.database import Database
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.folder import DataFolder
from loopwatch_collector.store.migrations import versions_of
from loopwatch_dashboards.app import build_app
from loopwatch_dashboards.people import People
from loopwatch_dashboards.site import ReloadStatus, Site
from loopwatch_dashboards.slack.sockets import SlackSockets


def secret(given: SecretStr | None) -> str | None:
    return given.get_secret_value() if given else None


def build_channels(settings: Settings) -> dict[str, tuple[ChannelSettings, Channel]]:
    channels = {}
    for name, given in settings.all_channels.items():
        try:
            channels[name] = given, given.build()
        except ValueError as problem:
            raise UserError(f"channel '{name}': {problem}") from None
    for index, route in enumerate(settings.routes):
        for name in set(route.channels) - channels.keys():
            variable = CHANNEL_VARIABLES[name]
            raise UserError(
                f"routes[{index}].channels: '{name}' is not set up; set {variable}, or add it under channels"
            )
    return channels


def open_stores(settings: Settings, closing: ExitStack) -> Stores:
    if url := secret(settings.clickhouse_url):
        cluster = settings.clickhouse_cluster or ("" if settings.clickhouse_replicated else None)
        database, name = Database.server(url, cluster), "the ClickHouse server at LOOPWATCH_CLICKHOUSE_URL"
    else:
        folder = DataFolder(settings.data, settings.min_free_mb, settings.store_memory_mb)
        closing.callback(folder.close)
        folder.open(versions_of(SCHEMAS))
        database, name = Database.embedded(folder), f"the store in {folder.path}"
    stores = Stores(database, secret(settings.ingest_token))
    closing.callback(stores.close)
    try:
        stores.upkeep.guard_disk()
        prepare_store(database)
    except StoreError as problem:
        raise UserError(f"can't use {name}: {problem}") from None
    return stores


def _kept_days(settings: Settings) -> KeptDays:
    return KeptDays(settings.kept.content_days, settings.kept.facts_days)


def _setup(settings: Settings) -> ActiveSettings:
    return ActiveSettings(settings.judging_only(), build_channels(settings), settings.routes, _kept_days(settings))


class Service:
    """All the parts of a server except its sockets, so that tests can run one in-process."""

    def __init__(self, settings: Settings, stores: Stores, base_url: str, clock: Clock) -> None:
        self.settings, self.stores = settings, stores
        setup = _setup(settings)
        self.reloads = ReloadStatus(applied_at=clock.now())
        self.alerting = Alerting(stores, setup, base_url, clock)
        self.people = People(settings.people, settings.people_in_slack)
        self.size_limit = SizeLimit(stores, clock, lambda: _kept_days(self.settings), settings.retention.max_gb)
        self.alerting.metrics.register(self.size_limit)
        self.writer = Writer(stores.spans, Stamps(stores, clock).next, self.size_limit.after_insert)
        hash_key, token = secret(settings.hash_key), secret(settings.ingest_token)
        reader = RequestReader(hash_key, settings.store_content, token, settings.budgeted, settings.redaction)
        self.receiver = Receiver(self.writer, reader, token)
        self.alerting.metrics.watch(setup.channels, self.alerting.lag, self.receiver.counts, stores.deliveries.counts)
        self.site = Site(
            self.alerting,
            people=self.people,
            guards_ingest=settings.ingest_token is not None,
            stores_content=settings.store_content,
            kept=lambda: _kept_days(self.settings),
            size_limit=self.size_limit,
            reloads=self.reloads,
            importer=SpanImporter(self.receiver, stores.database, stores.spans, self.size_limit.after_insert),
            new_masker=lambda: Masker(self.settings.redaction or DEFAULT_REDACTION, token),
        )
        self.slack_sockets = SlackSockets(self.site)

    def apply(self, settings: Settings) -> None:
        """Applies the settings that need no restart. If it raises, nothing has changed."""
        self.alerting.apply(_setup(settings))
        self.receiver.apply(settings.budgeted, settings.redaction)
        self.size_limit.max_gb = settings.retention.max_gb
        self.people.replace(settings.people, settings.people_in_slack)
        self.settings = settings

    def app(self) -> FastAPI:
        return build_app(self.site, http.router(self.receiver, self.settings.grpc_port), self.receiver.admits)

    def start(self, judges: bool) -> None:
        if self.stores.database.folder:
            self.alerting.scheduler.add("watch the disk", 1, self.stores.upkeep.guard_disk)
        self.alerting.scheduler.add("keep the store within max_gb", CHECK_EVERY, self.size_limit.enforce)
        self.alerting.scheduler.add("listen to Slack", 1, lambda: self.slack_sockets.maintain(self.alerting.judges))
        self.alerting.start(judges)

    def close(self) -> None:
        self.slack_sockets.close()
        self.receiver.close()
        self.writer.close()
        self.size_limit.close()
        self.alerting.stop()
