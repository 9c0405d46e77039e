"""What the callback adds to a request through a real LiteLLM proxy, beside the same proxy without it."""

import json
import random
import statistics
import tempfile
import time
from contextlib import ExitStack

import psutil

from bench.measure import seconds, server_with_webhook, show
from tests.support.litellm_proxy import Proxy, running_model
from tests.support.proxied_agent import ProxiedAgent
from tests.support.servers import ROOT

PROMPT_BYTES = 100_000
RUNS, TURNS = 10, 20  # the turns are those measured, once a run's prompt has reached its size
PAUSE = 0.03  # seconds, in which a proxy finishes logging and doesn't slow the other's request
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
        for api in ("chat", "responses", "messages"):
            for stream in (False, True):
                compare(proxies, api, stream)
                model.requests.clear()


def compare(proxies: list[Proxy], api: str, stream: bool) -> None:
    times: list[list[float]] = [[], []]
    cpu = [0.0, 0.0]
    for number in range(RUNS):
        agents = [with_long_prompt(proxy, api, stream, number) for proxy in proxies]
        time.sleep(0.5)
        before = list(map(cpu_seconds, proxies))
        for turn in range(TURNS):
            for side in (0, 1) if turn % 2 else (1, 0):
                times[side].append(seconds(agents[side].step))
                time.sleep(PAUSE)
        time.sleep(0.5)
        assert not any(agent.answer for agent in agents), "a run was stopped"
        cpu = [total + cpu_seconds(proxy) - was for total, proxy, was in zip(cpu, proxies, before, strict=True)]
    added = statistics.median(after - before for before, after in zip(*times, strict=True))
    show(
        f"{api}, {'streamed' if stream else 'plain'}",
        f"{added * 1000:+.1f} ms on {statistics.median(times[0]) * 1000:.0f} ms, "
        f"CPU {(cpu[1] - cpu[0]) / RUNS / TURNS * 1000:+.1f} ms",
    )


def with_long_prompt(proxy: Proxy, api: str, stream: bool, number: int) -> ProxiedAgent:
    agent = ProxiedAgent(proxy, api, stream, key="bench..1", name=f"{api} {stream} {number}", calls=1000)
    words = random.Random(agent.name)
    agent.tool = lambda _: " ".join(words.choices(WORDS, k=1000))
    while len(json.dumps(agent.history)) < PROMPT_BYTES:
        agent.step()
    agent.tool = lambda _: " ".join(words.choices(WORDS, k=50))
    return agent


def cpu_seconds(proxy: Proxy) -> float:
    return float(sum(psutil.Process(proxy.process.pid).cpu_times()[:2]))
