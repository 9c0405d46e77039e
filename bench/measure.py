"""What the parts of the benchmark share."""

import re
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import psutil

from bench.load import Load, paced, post_all
from tests.support.receivers import Receiver
from tests.support.servers import Server, eventually

# The `loopwatch` command of another checkout, while a part measures that one's server.
other_server: ContextVar[Path | None] = ContextVar("other_server", default=None)


def show(name: str, figure: str) -> None:
    print(f"{name:<46} {figure}", flush=True)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def median_seconds(work: Callable[[], object], times: int = 7) -> float:
    return statistics.median(seconds(work) for _ in range(times))


@contextmanager
def server_with_webhook(**variables: object) -> Iterator[tuple[Server, Receiver]]:
    with tempfile.TemporaryDirectory() as folder, Receiver() as hook:
        server = Server(folder, LOOPWATCH_WEBHOOK_URL=hook.url, **variables)
        if command := other_server.get():
            server.program = ["-c", "import os, sys; os.execv(sys.argv[1], sys.argv[1:])", str(command.absolute())]
        with server:
            yield server, hook


@contextmanager
def steady_load(server: Server, load: Load, spans_a_second: int = 1000) -> Iterator[None]:
    stop, batch = threading.Event(), spans_a_second // 5
    thread = threading.Thread(
        target=post_all, args=[server.url, paced(load.requests(10**9, batch), spans_a_second, batch, stop)]
    )
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def peak_memory_mb(server: Server) -> float:
    """With its reader processes."""
    process = psutil.Process(server.process.pid)
    statuses = (Path(f"/proc/{member.pid}/status").read_text() for member in (process, *process.children()))
    return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) / 1000


def stored_bytes(server: Server) -> int:
    return sum(table["bytes"] for table in server.get("/api/status")["storage"]["tables"])


def cpu_seconds(server: Server) -> float:
    """With its reader processes."""
    process = psutil.Process(server.process.pid)
    return float(sum(sum(member.cpu_times()[:2]) for member in (process, *process.children())))


def metric(server: Server, name: str) -> float:
    return float(re.findall(rf"^loopwatch_{name} (\S+)", server.http.get("/metrics").text, re.MULTILINE)[0])


def wait_until_idle(server: Server) -> None:
    """Idle for longer than a tick, so that what was sent has been judged."""
    eventually(lambda: cpu_share(server, 1) < 0.1, 900)


def cpu_share(server: Server, over: float) -> float:
    process = psutil.Process(server.process.pid)
    return float(process.cpu_percent(over)) / 100
