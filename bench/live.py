"""Many agents at once, each sending a turn every few seconds. How late is another service's alert beside them?"""

import asyncio
import itertools
import math
import random
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from bench.live_traffic import MAX_TURNS, LongRun, finished_runs, request, tool_loop
from bench.load import post_all
from bench.measure import cpu_seconds, metric, peak_memory_mb, server_with_webhook, show, stored_bytes
from tests.support.servers import ROOT, eventually, free_port

TURN_INTERVAL = 3.0  # seconds between two turns of one run
CANARY_INTERVAL = 0.937  # out of step with the server's timers
SEND_INTERVAL = 0.005
MAX_CONNECTIONS = 500
RUNS_IN_REQUEST = 10  # of their earlier turns, which are sent before the measurement
FINISHED_RUNS = 20  # of each service, which is enough to learn from
FLOOR_SECONDS = 6
ALERT_TIMEOUT = 25


class Fleet:
    """Sends each run's turns on time, however slowly the server answers, and a loop of another service now and then."""

    def __init__(self, runs: Sequence[LongRun], port: int) -> None:
        self._runs, self._port = runs, port
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self._connections = asyncio.Semaphore(MAX_CONNECTIONS)
        self.answer_delays: list[float] = []
        self.loops_sent_at: dict[str, float] = {}
        self.turns = self.bytes_sent = self.refusals = 0

    async def send_for(self, seconds: float) -> None:
        began, runs, chance = time.time(), itertools.cycle(self._runs), random.Random()
        async with asyncio.TaskGroup() as requests:
            while (elapsed := time.time() - began) < seconds:
                while self.turns < elapsed * len(self._runs) / TURN_INTERVAL:
                    run = next(runs)
                    requests.create_task(self._send(request(run.turn(time.time()), run.service)))
                    self.turns += 1
                if elapsed > (len(self.loops_sent_at) + 1) * CANARY_INTERVAL:
                    trace_id, body = tool_loop(chance, time.time())
                    self.loops_sent_at[trace_id] = time.time()
                    requests.create_task(self._send(body))
                await asyncio.sleep(SEND_INTERVAL)
        for _, writer in self._idle:
            writer.close()

    async def _send(self, body: bytes) -> None:
        began = time.monotonic()
        async with self._connections:
            while (status := await self._post(body)) == 503:
                self.refusals += 1
                await asyncio.sleep(1)
        assert status == 200, status
        self.answer_delays.append(time.monotonic() - began)
        self.bytes_sent += len(body)

    async def _post(self, body: bytes) -> int:
        while self._idle and self._idle[-1][0].at_eof():
            self._idle.pop()[1].close()
        reader, writer = self._idle.pop() if self._idle else await asyncio.open_connection("127.0.0.1", self._port)
        head = f"POST /v1/traces HTTP/1.1\r\nHost: 127.0.0.1:{self._port}\r\nContent-Type: application/x-protobuf"
        writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        try:
            answer = (await reader.readuntil(b"\r\n\r\n")).lower()
        except (asyncio.IncompleteReadError, ConnectionError):  # the server closed it as idle just then
            writer.close()
            return await self._post(body)
        await reader.readexactly(int(answer.partition(b"content-length:")[2].split()[0]))
        self._idle.append((reader, writer))
        return int(answer.split()[1])


def _runs_of_every_age(
    kind: type[LongRun], count: int, max_prompt_bytes: int, services: int
) -> tuple[list[LongRun], list[bytes]]:
    """The runs, and the requests with their earlier turns. With many services, each has finished runs too."""
    chance, now = random.Random(5), time.time()
    runs = [kind(chance, max_prompt_bytes) for _ in range(count)]
    histories = [
        b"".join(span for ago in range(age, 0, -1) for span in run.turn(now - ago * TURN_INTERVAL, short_prompt=True))
        for run, age in zip(runs, (MAX_TURNS * index // count for index in range(count)), strict=True)
    ]
    names = [f"service-{number}" for number in range(services)]
    for run, name in zip(runs, names, strict=False):
        run.service = name
    earlier = [finished_runs(chance, now - 600, name, FINISHED_RUNS) for name in names]
    earlier += [request([history], run.service) for run, history in zip(runs, histories, strict=True)]
    chance.shuffle(runs)
    return runs, [b"".join(earlier[at : at + RUNS_IN_REQUEST]) for at in range(0, len(earlier), RUNS_IN_REQUEST)]


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _floor(runs: Sequence[LongRun]) -> float:
    """CPU seconds for a turn, in a bare FastAPI route."""
    port = free_port()
    with subprocess.Popen([sys.executable, "-m", "bench.bare_route", str(port)], cwd=ROOT) as route:
        try:
            eventually(lambda: _is_listening(port))
            process, fleet = psutil.Process(route.pid), Fleet(runs, port)
            before = sum(process.cpu_times()[:2])
            asyncio.run(fleet.send_for(FLOOR_SECONDS))
            return float(sum(process.cpu_times()[:2]) - before) / fleet.turns
        finally:
            route.kill()


def run(kind: type[LongRun], count: int, max_prompt_bytes: int, seconds: float, services: int = 0) -> None:
    runs, earlier_turns = _runs_of_every_age(kind, count, max_prompt_bytes, services)
    with server_with_webhook() as (server, hook):
        post_all(server.url, earlier_turns, senders=2)
        time.sleep(2)
        eventually(lambda: metric(server, "engine_lag_seconds") < 1, 300)
        asyncio.run(Fleet(runs, server.port).send_for(TURN_INTERVAL))  # so that the server has seen each whole prompt
        fleet, cpu_before, disk_before = Fleet(runs, server.port), cpu_seconds(server), stored_bytes(server)
        asyncio.run(fleet.send_for(seconds))
        cpu = (cpu_seconds(server) - cpu_before) / fleet.turns
        lag = metric(server, "engine_lag_seconds")
        with suppress(AssertionError):  # an alert that never comes counts as infinitely late
            eventually(lambda: fleet.loops_sent_at.keys() <= {a["trace_id"] for a in hook.alerts}, ALERT_TIMEOUT)
        alerted_at = {alert["trace_id"]: post.at for post in reversed(hook.requests) for alert in post.json["alerts"]}
        memory, disk = peak_memory_mb(server), (stored_bytes(server) - disk_before) / fleet.turns
    delays = [alerted_at.get(trace_id, math.inf) - sent_at for trace_id, sent_at in fleet.loops_sent_at.items()]
    prompts = f", prompts of up to {max_prompt_bytes // 1000} KB" if max_prompt_bytes else ""
    among = f", among {services:,} services" if services else ""
    show(
        f"{count:,} {kind.description}{prompts}{among}",
        f"{fleet.turns / seconds:,.0f} turns/s, {fleet.refusals} refused",
    )
    show("  another service's alert", f"p50 {statistics.median(delays):.2f} s, worst {max(delays):.2f} s")
    show("  the engine's lag, at the end", f"{lag:.2f} s")
    show("  a request is answered", f"p50 {statistics.median(fleet.answer_delays):.2f} s")
    show("  server CPU a turn", f"{cpu * 1000:.2f} ms; a bare route takes {_floor(runs) * 1000:.2f} ms")
    show("  bytes a turn", f"{fleet.bytes_sent / fleet.turns:,.0f} sent, {disk:,.0f} on disk")
    show("  peak server memory", f"{memory:,.0f} MB")
