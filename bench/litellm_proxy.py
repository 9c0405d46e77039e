"""What the callback adds to a request through a real LiteLLM proxy, beside the same proxy without it."""

import json
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from typing import Any

import psutil

from bench.measure import server_with_webhook, show
from tests.support.litellm_proxy import Proxy, running_model
from tests.support.proxied_agent import ProxiedAgent
from tests.support.servers import ROOT

PROMPT_BYTES = 100_000
RUNS, TURNS = 10, 20
PAUSE = 0.03  # seconds, in which a proxy finishes logging and doesn't slow the other's request
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
Json = dict[str, Any]
WORDS = [f"word{number}" for number in range(5000)]


def run() -> None:
    with ExitStack() as closing:
        server, _ = closing.enter_context(server_with_webhook())
        model, proxies = closing.enter_context(running_model()), []
        for options in ({"callbacks": ()}, {"LOOPWATCH_ENDPOINT": server.url}):
            folder = closing.enter_context(tempfile.TemporaryDirectory())
            proxies.append(closing.enter_context(Proxy(ROOT / ".venv-litellm/bin/python", folder, model, **options)))
        for proxy in proxies:
            proxy.wait_until_up()
        for api in PATHS:
            bodies = requests_of_a_run(proxies[0], model.requests, api)
            for stream in (False, True):
                compare(proxies, api, stream, bodies)
                model.requests.clear()


def requests_of_a_run(proxy: Proxy, asked: dict[str, list[Json]], api: str) -> list[Json]:
    """From where its prompt has reached its size. They are replayed, since a client's own work would add noise."""
    agent, words = ProxiedAgent(proxy, api, key="bench..1", name=api, calls=1000), random.Random(0)
    agent.tool = lambda _: " ".join(words.choices(WORDS, k=1000))
    while len(json.dumps(agent.history)) < PROMPT_BYTES:
        agent.step()
    agent.tool = lambda _: " ".join(words.choices(WORDS, k=20))
    for _ in range(TURNS):
        agent.step()
    return [body | {"model": "smart" if api == "messages" else "fast"} for body in asked[api][-TURNS:]]


def compare(proxies: list[Proxy], api: str, stream: bool, bodies: list[Json]) -> None:
    times: list[list[float]] = [[], []]
    cpu_before = list(map(cpu_seconds, proxies))
    for number in range(RUNS):
        headers = {"authorization": f"Bearer sk-bench..{number}{stream}", "content-type": "application/json"}
        for turn, body in enumerate(bodies):
            # Each run has its own text, so that nothing is remembered from the one before.
            content = json.dumps(body | {"stream": stream}).replace("word", f"{stream:d}{number}th").encode()
            for side in (0, 1) if turn % 2 else (1, 0):
                began = time.perf_counter()
                reply = proxies[side].http.post(PATHS[api], content=content, headers=headers)
                times[side].append(time.perf_counter() - began)
                assert "track" in reply.raise_for_status().text and "Loopwatch" not in reply.text
                time.sleep(PAUSE)
    time.sleep(0.5)
    cpu = [(cpu_seconds(proxy) - was) / RUNS / TURNS for proxy, was in zip(proxies, cpu_before, strict=True)]
    added = statistics.median(after - before for before, after in zip(*times, strict=True))
    show(
        f"{api}, {'streamed' if stream else 'plain'}",
        f"{added * 1000:+.1f} ms on {statistics.median(times[0]) * 1000:.0f} ms, "
        f"CPU {(cpu[1] - cpu[0]) * 1000:+.1f} ms on {cpu[0] * 1000:.0f} ms",
    )


def cpu_seconds(proxy: Proxy) -> float:
    return float(sum(psutil.Process(proxy.process.pid).cpu_times()[:2]))
