"""The engine and the pages over a large store, and over one very long run."""

import gc
import shutil
import time
from functools import partial

from playwright.sync_api import sync_playwright

from bench.load import Load, post_all
from bench.measure import (
    median_seconds,
    metric,
    peak_memory_mb,
    seconds,
    server_with_webhook,
    show,
    steady_load,
    stored_bytes,
)
from tests.support.servers import Server, eventually
from tests.support.story import Story, report

PAGES = (
    "/",
    "/problems",
    "/alerts",
    "/traces",
    "/traces?sort=cost&tool=lookup_orders",
    "/traces?call_id=call_none",
    "/search?q=call_none",
    "/tools",
    "/tools/calls?tool=lookup_orders",
    "/tools/calls?tool=lookup_orders&only=repeats",
    "/cost?by=model",
    "/cost?by=conversation",
    "/status",
)


def _page(server: Server, path: str) -> float:
    return median_seconds(lambda: server.http.get(path).raise_for_status())


def _tick(server: Server, load: Load) -> float:
    with steady_load(server, load):
        time.sleep(3)
        before = [metric(server, f"engine_tick_seconds_{part}") for part in ("sum", "count")]
        time.sleep(20)
        after = [metric(server, f"engine_tick_seconds_{part}") for part in ("sum", "count")]
    return (after[0] - before[0]) / (after[1] - before[1])


def large_store(largest: int) -> None:
    load, figures = Load(3), []
    with server_with_webhook() as (server, _):
        for size in (largest // 10, largest):
            post_all(server.url, load.requests(size - load.spans))
            eventually(lambda: metric(server, "engine_lag_seconds") < 1, 900)
            time.sleep(20)  # for merges
            oldest = server.get("/api/alerts", limit=1, offset=load.loops // 2)["alerts"][0]
            pages = {path: _page(server, path) for path in (*PAGES, f"/alerts/{oldest['id']}")}
            trace, tick = _page(server, f"/traces/{oldest['trace_id']}"), _tick(server, load)
            slowest = max(pages, key=pages.__getitem__)
            figures.append((tick, trace))
            show(f"at {size:,} spans", f"tick {tick * 1000:.0f} ms, trace page {trace * 1000:.0f} ms")
            show("  slowest page", f"{pages[slowest] * 1000:.0f} ms ({slowest})")
        (tick, trace), (large_tick, large_trace) = figures
        show("ten times the spans", f"tick {large_tick / tick:.1f} times, trace page {large_trace / trace:.1f} times")
        stored = stored_bytes(server)
        show(
            "peak server memory, and disk", f"{peak_memory_mb(server):,.0f} MB; {stored / load.spans:,.0f} bytes a span"
        )


def _long_run(calls: int) -> Story:
    story = Story(history=3)
    for number in range(calls):
        story.call(f"tool_{number % 3}", {"n": number % 50}, "Nothing found.")
    return story.finish()


def long_run() -> None:
    gc.set_threshold(100_000)  # as `check` and `serve` do
    short, long = (min(seconds(partial(report, _long_run(calls))) for _ in range(3)) for calls in (500, 5000))
    show("judging 500 and 5,000 calls", f"{short * 1000:.0f} and {long * 1000:.0f} ms, {long / short:.1f} times")
    story = _long_run(2500)
    with server_with_webhook() as (server, _), sync_playwright() as playwright:
        server.send(story).raise_for_status()
        eventually(server.alerts)
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_page()

        def open_trace() -> None:
            page.goto(f"{server.url}/traces/{story.trace_id}")
            page.evaluate("new Promise(painted => requestAnimationFrame(() => setTimeout(painted)))")

        show(f"a {len(story.spans):,}-span trace in Chromium", f"{median_seconds(open_trace, 5):.2f} s")
