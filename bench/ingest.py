"""Spans a second until they can be queried and every loop has reached the webhook."""

import os
import sqlite3
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

import httpx
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from bench.load import BATCH, Load, post_all
from bench.measure import cpu_seconds, peak_memory_mb, seconds, server_with_webhook, show
from tests.support.servers import eventually, free_port

PHOENIX_BATCHES = 8


def decode_floor(requests: Sequence[bytes]) -> float:
    """Spans a second when the protobuf is parsed and each attribute's text is read into a dict, and nothing else."""

    def decode() -> int:
        spans = 0
        for body in requests[:60]:
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                for scoped in group.scope_spans:
                    spans += len(scoped.spans)
                    for span in scoped.spans:
                        _ = {a.key: a.value.string_value for a in span.attributes}
        return spans

    return decode() / min(seconds(decode) for _ in range(3))


def phoenix_rate(requests: list[bytes], command: Path) -> float:
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            "PHOENIX_WORKING_DIR": folder,
            "PHOENIX_HOST": "127.0.0.1",
            "PHOENIX_PORT": str(port),
            "PHOENIX_GRPC_PORT": str(free_port()),
            "PHOENIX_TELEMETRY_ENABLED": "false",
            "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
        }
        quiet = subprocess.DEVNULL
        phoenix = subprocess.Popen([command, "serve"], env=os.environ | variables, stdout=quiet, stderr=quiet)

        def is_up() -> bool:
            if phoenix.poll() is not None:
                raise SystemExit(f"Phoenix did not start. Run `{command} serve` to see why.")
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/healthz", trust_env=False).is_success
            return False

        def stored() -> int:
            time.sleep(0.2)
            with closing(sqlite3.connect(f"file:{folder}/phoenix.db?mode=ro", uri=True)) as database:
                return int(database.execute("SELECT count(*) FROM spans").fetchone()[0])

        try:
            eventually(is_up, 180)
            began, spans = time.perf_counter(), PHOENIX_BATCHES * BATCH
            post_all(f"http://127.0.0.1:{port}", requests[:PHOENIX_BATCHES])
            eventually(lambda: stored() >= spans, 600)
            return spans / (time.perf_counter() - began)
        finally:
            phoenix.kill()
            phoenix.wait()


def run(spans: int, phoenix: Path | None) -> float:
    """Returns the spans a second."""
    load = Load(1)
    requests = list(load.requests(spans))
    floor = decode_floor(requests)
    with server_with_webhook() as (server, hook):
        began, cpu_before = time.perf_counter(), cpu_seconds(server)
        post_all(server.url, requests)
        eventually(lambda: len(hook.alerts) >= load.loops, 300)
        assert server.get("/api/stats")["spans"] == load.spans
        rate = load.spans / (time.perf_counter() - began)
        assert len({alert["id"] for alert in hook.alerts}) == load.loops
        show("decode floor", f"{floor:,.0f} spans/s")
        show("ingest, until queryable and alerted", f"{rate:,.0f} spans/s, {rate / floor:.0%} of the floor")
        show("server CPU a span", f"{(cpu_seconds(server) - cpu_before) / load.spans * 1e6:.0f} µs")
        show("peak server memory", f"{peak_memory_mb(server):,.0f} MB")
    if phoenix:
        theirs = phoenix_rate(requests, phoenix)
        show("Phoenix on the same batches", f"{theirs:,.0f} spans/s; Loopwatch is {rate / theirs:,.0f} times as fast")
    return rate
