"""Puts a server together from its settings, and takes it apart again in order."""

import logging
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from pydantic import SecretStr

from loopwatch.config.settings import Settings
from loopwatch.errors import UserError
from loopwatch_alerts.engine.alerting import Alerting
from loopwatch_alerts.engine.retention import Retention
from loopwatch_alerts.engine.stamps import Stamps
from loopwatch_alerts.model.clock import Clock, StoreTime
from loopwatch_alerts.notify.channels.building import build_channel
from loopwatch_alerts.notify.channels.channel import Channel
from loopwatch_alerts.notify.channels.settings import ChannelSettings
from loopwatch_alerts.store.stores import SCHEMAS, Stores
from loopwatch_collector.ingest import http
from loopwatch_collector.ingest.allocation import tune_for_batches
from loopwatch_collector.ingest.grpc_server import grpc_server
from loopwatch_collector.ingest.readers import RequestReader
from loopwatch_collector.ingest.receiver import Receiver
from loopwatch_collector.ingest.writer import Writer
from loopwatch_collector.store.database import Database
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.folder import DataFolder
from loopwatch_collector.store.migrations import migrate, versions_of
from loopwatch_dashboards.app import build_app
from loopwatch_dashboards.site import Site

logger = logging.getLogger("loopwatch")
BACKLOG = 1024
GRACE = 15  # seconds that requests get to finish at shutdown


def secret(given: SecretStr | None) -> str | None:
    return given.get_secret_value() if given else None


def build_channels(settings: Settings) -> dict[str, tuple[ChannelSettings, Channel]]:
    channels = {}
    for name, given in settings.all_channels.items():
        try:
            channels[name] = given, build_channel(given)
        except ValueError as problem:
            raise UserError(f"channel '{name}': {problem}") from None
    for index, route in enumerate(settings.routes):
        for name in set(route.channels) - channels.keys():
            variable = "LOOPWATCH_SLACK_WEBHOOK_URL" if name == "slack" else "LOOPWATCH_WEBHOOK_URL"
            raise UserError(
                f"routes[{index}].channels: '{name}' is not set up; set {variable}, or add it under channels"
            )
    return channels


def check_access(settings: Settings) -> None:
    if not settings.is_loopback and not (settings.ingest_token and settings.admin_token):
        raise UserError(f"listening on {settings.host} needs both LOOPWATCH_INGEST_TOKEN and LOOPWATCH_ADMIN_TOKEN")


def open_stores(settings: Settings, closing: ExitStack) -> Stores:
    if url := secret(settings.clickhouse_url):
        cluster = settings.clickhouse_cluster or ("" if settings.clickhouse_replicated else None)
        database, name = Database.server(url, cluster), "the ClickHouse server at LOOPWATCH_CLICKHOUSE_URL"
    else:
        folder = DataFolder(settings.data, settings.min_free_mb, settings.store_memory_mb)
        closing.callback(folder.close)
        folder.open(versions_of(SCHEMAS))
        database, name = Database.embedded(folder), f"the store in {folder.path}"
    stores = Stores(database)
    closing.callback(stores.close)
    try:
        stores.upkeep.guard_disk()
        migrate(database, SCHEMAS)
    except StoreError as problem:
        raise UserError(f"can't use {name}: {problem}") from None
    return stores


def check_sql(settings: Settings) -> None:
    """Runs each custom rule's query on an empty store."""
    queries = {rule.name: rule.sql for rule in settings.custom_rules if rule.sql}
    if not queries:
        return
    with tempfile.TemporaryDirectory() as folder, ExitStack() as closing:
        stores = open_stores(Settings(data=Path(folder), min_free_mb=0), closing)
        for name, sql in queries.items():
            try:
                stores.user_sql.rows(sql)
            except StoreError as problem:
                raise UserError(f"custom rule '{name}': sql: {problem}") from None


class Service:
    """Everything but the sockets and the schedule."""

    def __init__(self, settings: Settings, stores: Stores, base_url: str, clock: Clock) -> None:
        self.settings, self.stores = settings, stores
        channels, judging, kept = build_channels(settings), settings.judging_only(), settings.retention
        self.alerting = Alerting(stores, judging, channels, settings.routes, base_url, clock.now, clock.steady)
        self._retention = Retention(
            stores, clock, lambda: self.alerting.runs.judged_until, kept.content_days, kept.facts_days
        )
        self.writer = Writer(stores.spans, Stamps(stores, clock).next)
        reader = RequestReader(secret(settings.hash_key), settings.store_content, secret(settings.ingest_token))
        self.receiver = Receiver(self.writer, reader, secret(settings.ingest_token))
        self.alerting.metrics.watch(channels, self.alerting.lag, self.receiver.counts, stores.deliveries.counts)

    def app(self) -> FastAPI:
        retention = self.settings.retention
        site = Site(
            self.alerting,
            admin_token=secret(self.settings.admin_token),
            guards_ingest=self.settings.ingest_token is not None,
            stores_content=self.settings.store_content,
            content_days=retention.content_days,
            facts_days=retention.facts_days,
        )
        return build_app(site, http.router(self.receiver, self.settings.grpc_port))

    def expire(self) -> None:
        self._retention.run()

    def start(self, judges: bool) -> None:
        if self.stores.database.folder:
            self.alerting.scheduler.add("watch the disk", 1, self.stores.upkeep.guard_disk)
        if judges:
            self.alerting.scheduler.add("delete what has expired", 10, self.expire)
            self.alerting.scheduler.add("finish erasures", 1, lambda: self.stores.eraser.finish(self.alerting.clock()))
        self.alerting.start(judges)

    def close(self) -> None:
        self.receiver.close()
        self.writer.close()
        self.alerting.stop()


def _service(settings: Settings, stores: Stores, base_url: str) -> Service:
    if stores.database.folder:
        return Service(settings, stores, base_url, Clock(time.time, time.monotonic))
    shared = StoreTime(stores.database)
    shared.synchronize()
    service = Service(settings, stores, base_url, Clock(shared.now, time.monotonic))
    service.alerting.scheduler.add("read the store's clock", 1, shared.synchronize)
    return service


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise UserError(f"can't listen on {host} port {port}: {(error.strerror or str(error)).lower()}") from None
    return listener


@contextmanager
def running(
    settings: Settings, judges: bool = True, prepare: Callable[[Stores], None] | None = None
) -> Iterator[Service]:
    """A server that answers from threads of its own. On leaving, it stores and judges what it has taken in."""
    check_access(settings)
    build_channels(settings)
    if not judges and not settings.clickhouse_url:
        raise UserError("--no-engine needs LOOPWATCH_CLICKHOUSE_URL: no other process can open the embedded store")
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    with ExitStack() as closing:
        # Bound first, to fail early, and listening last, so that a connection means a server that is ready.
        listener = closing.enter_context(_bind(settings.host, settings.port))
        if settings.grpc_port:
            try:
                _bind(settings.host, settings.grpc_port).close()  # gRPC's own error names no cause
            except UserError as problem:
                raise UserError(f"{problem}; choose another --grpc-port, or 0 to turn gRPC off") from None
        local_url = f"http://{'127.0.0.1' if settings.host in ('0.0.0.0', '::') else host}:{listener.getsockname()[1]}"
        stores = open_stores(settings, closing)
        if prepare:
            prepare(stores)
        service = _service(settings, stores, settings.public_url or local_url)
        closing.callback(service.close)
        service.start(judges)
        try:
            if settings.grpc_port:
                over_grpc = grpc_server(service.receiver, f"{host}:{settings.grpc_port}")
                over_grpc.start()
                closing.callback(lambda: over_grpc.stop(GRACE).wait())
            app = service.app()
            listener.listen(BACKLOG)
        except (OSError, RuntimeError):
            raise UserError(f"port {settings.port} or {settings.grpc_port} is already in use") from None
        closing.enter_context(_serving(app, listener))
        grpc_note = f", gRPC on port {settings.grpc_port}" if settings.grpc_port else ""
        logger.info("Loopwatch is at %s (OTLP and dashboards%s)", local_url, grpc_note)
        yield service


@contextmanager
def _serving(app: FastAPI, listener: socket.socket) -> Iterator[None]:
    options: dict[str, Any] = {"timeout_graceful_shutdown": GRACE, "timeout_keep_alive": 75, "backlog": BACKLOG}
    web = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, server_header=False, **options))
    thread = threading.Thread(target=web.run, args=[[listener]], name="loopwatch-http")
    thread.start()
    try:
        yield
    finally:
        web.should_exit = True
        thread.join()


def stop_on_signals() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def wait_for_signal() -> None:
    with suppress(KeyboardInterrupt):
        while True:
            time.sleep(1)  # a signal that lands on one of chDB's threads would not end a longer sleep


def serve(settings: Settings, judges: bool = True) -> None:
    stop_on_signals()
    with running(settings, judges):
        tune_for_batches()
        # A request passes through some fifty reads and writes, and after each waits this long for a busy engine.
        sys.setswitchinterval(0.0005)
        if judges:
            names = ", ".join(settings.all_channels)
            logger.info("Alerts go to: %s", names or "the dashboard only; set LOOPWATCH_SLACK_WEBHOOK_URL for Slack")
        wait_for_signal()
        logger.info("Stopping")
