"""`loopwatch import` of a month of runs, from the start of the command to its summary."""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from bench.load import Load
from bench.measure import cpu_seconds, peak_memory_mb, seconds, server_with_webhook, show
from loopwatch_collector.otlp.from_protobuf import read_traces
from loopwatch_collector.otlp.to_json import write_document
from tests.support.servers import environment

DAYS = 29


def write_month(path: Path, load: Load, spans: int) -> None:
    """As OTLP JSON Lines, with the runs in no order of time."""
    with path.open("w") as file:
        now = time.time_ns()
        for request in load.requests(spans):
            moved = []
            for span in read_traces(request).spans:
                shift = now - random.Random(span.trace_id).randrange(3600, DAYS * 86_400) * 10**9 - load.recorded_at
                moved.append(replace(span, start=span.start + shift, end=span.end + shift))
            print(json.dumps(write_document(moved)), file=file)


def run(spans: int) -> float:
    load = Load(1)
    with server_with_webhook(LOOPWATCH_RETENTION__CONTENT_DAYS=30) as (server, hook):
        write_month(path := server.folder / "month.jsonl", load, spans)
        peaks_mb = []

        def import_file() -> None:
            before = cpu_seconds(server)
            command = [sys.executable, "-m", "loopwatch", "import", str(path), "--url", server.url]
            with subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL) as process:
                _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            peaks_mb.append(usage.ru_maxrss / 1000)
            own, servers = usage.ru_utime + usage.ru_stime, cpu_seconds(server) - before
            show("CPU of one import", f"command {own:.1f} s, server {servers:.1f} s")

        first, second = seconds(import_file), seconds(import_file)
        found = server.get("/api/stats")["spans"], len(server.alerts(range="30d")), hook.messages
        assert found == (load.spans, load.loops, []), found
        show(
            f"import of {load.spans:,} spans, {path.stat().st_size / 1e6:,.0f} MB", f"{load.spans / first:,.0f} spans/s"
        )
        show("  the same again", f"{load.spans / second:,.0f} spans/s")
        show("  peak memory", f"command {max(peaks_mb):,.0f} MB, server {peak_memory_mb(server):,.0f} MB")
    return load.spans / first
