"""What guarded processes cost the server while they wait for orders, and how soon they hear of one."""

import asyncio
import random
import resource
import time
from contextlib import suppress

import msgspec

from bench.measure import cpu_share, server_with_webhook, show
from loopwatch_collector.model.orders import MAX_WAIT, ORDERS_PATH, Orders
from tests.support.servers import Server

PROCESSES, SERVICES = 1000, 20
MEASURED = 25  # seconds, in which every poll ends and is made again


async def _listen(port: int, service: str, heard_at: list[float]) -> None:
    """As `sdk/listener.py` does, with a connection of its own."""
    known = ""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with suppress(asyncio.CancelledError):
        while True:
            query = f"service={service}&known={known}&changes=1&wait={random.randint(MAX_WAIT // 2, MAX_WAIT)}"
            writer.write(f"GET {ORDERS_PATH}?{query} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n\r\n".encode())
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            if not head.startswith(b"http/1.1 304"):
                length = int(head.partition(b"content-length:")[2].split()[0])
                orders = msgspec.json.decode(await reader.readexactly(length), type=Orders)
                known = orders.version
                if orders.orders:
                    heard_at.append(time.monotonic())
            await asyncio.sleep(random.uniform(0.1, 0.2))
    writer.close()


async def _measure(server: Server) -> None:
    heard_at: list[float] = []
    async with asyncio.TaskGroup() as group:
        fleet = [group.create_task(_listen(server.port, f"s{n % SERVICES}", heard_at)) for n in range(PROCESSES)]
        await asyncio.sleep(MAX_WAIT // 2)  # until polls begin to end
        share = await asyncio.to_thread(cpu_share, server, MEASURED)
        show(f"server with {PROCESSES:,} idle guarded processes", f"{share:.1%} of a core")
        asked = time.monotonic()
        (await asyncio.to_thread(server.http.post, "/api/services/s0/pause")).raise_for_status()
        async with asyncio.timeout(MAX_WAIT):
            while len(heard_at) < PROCESSES // SERVICES:
                await asyncio.sleep(0.01)
        show(f"a pause reaches all {len(heard_at)} of a service", f"{max(heard_at) - asked:.2f} s")
        for process in fleet:
            process.cancel()


def run() -> None:
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    with server_with_webhook() as (server, _):
        asyncio.run(_measure(server))
