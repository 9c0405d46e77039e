"""Starts a server on its ports, and shuts it down in the right order."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI

from loopwatch.config.settings import Settings
from loopwatch.errors import UserError
from loopwatch.server.checks import check_access
from loopwatch.server.service import Service, build_channels, open_stores
from loopwatch_alerts.model.clock import Clock, StoreTime
from loopwatch_alerts.store.stores import Stores
from loopwatch_collector.ingest.grpc_server import grpc_server

logger = logging.getLogger("loopwatch")
BACKLOG = 1024
SHUTDOWN_TIMEOUT = 15  # seconds that requests get to finish at shutdown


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
    """Runs a server on background threads. On exit, it first stores and judges all the spans that it accepted."""
    check_access(settings)
    build_channels(settings)
    if not judges and not settings.clickhouse_url:
        raise UserError("--no-engine needs LOOPWATCH_CLICKHOUSE_URL: no other process can open the embedded store")
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    with ExitStack() as closing:
        # Bind first, to fail early. Listen last, so that a client that can connect finds the server ready.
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
                grpc = grpc_server(service.receiver, f"{host}:{settings.grpc_port}")
                grpc.start()
                closing.callback(lambda: grpc.stop(SHUTDOWN_TIMEOUT).wait())
            app = service.app()
            listener.listen(BACKLOG)
        except (OSError, RuntimeError):
            raise UserError(f"port {settings.port} or {settings.grpc_port} is already in use") from None
        closing.enter_context(_serving(app, listener))
        closing.callback(service.alerting.board.close)
        grpc_note = f", gRPC on port {settings.grpc_port}" if settings.grpc_port else ""
        logger.info("Loopwatch is at %s (OTLP and dashboards%s)", local_url, grpc_note)
        yield service


@contextmanager
def _serving(app: FastAPI, listener: socket.socket) -> Iterator[None]:
    options: dict[str, Any] = {
        "timeout_graceful_shutdown": SHUTDOWN_TIMEOUT,
        "timeout_keep_alive": 75,
        "backlog": BACKLOG,
    }
    web = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, server_header=False, **options))
    thread = threading.Thread(target=web.run, args=[[listener]], name="loopwatch-http")
    thread.start()
    try:
        yield
    finally:
        web.should_exit = True
        thread.join()
