"""Ingest of runs whose prompts grow to 100 KB of varied text, as those of real agents do."""

import itertools
import random
import string
import time
from collections.abc import Iterator

from bench.ingest import decode_floor
from bench.load import post_all, request_of
from bench.measure import peak_memory_mb, server_with_webhook, show, stored_bytes, wait_until_idle
from tests.support.servers import eventually
from tests.support.story import Story

TURNS, RESULT_BYTES = 25, 4000
AGENTS = 50  # a request holds one turn of each, so that no prompt in it repeats another
ROUNDS = 4
VOCABULARY = 20_000


class Prose:
    """Invented words, as unevenly common as those of a real language."""

    def __init__(self, chance: random.Random) -> None:
        self._chance = chance
        self._words = [
            "".join(chance.choices(string.ascii_lowercase, k=chance.randint(2, 9))) for _ in range(VOCABULARY)
        ]
        self._weights = list(itertools.accumulate(1 / rank for rank in range(1, VOCABULARY + 1)))

    def text(self, size: int) -> str:
        lines = (self._chance.choices(self._words, cum_weights=self._weights, k=12) for _ in range(size // 50))
        return "\n".join(f"{' '.join(words)} {self._chance.randrange(1000)}." for words in lines)[:size]


def requests(rounds: int = ROUNDS) -> Iterator[tuple[bytes, int]]:
    """Each with the number of its spans."""
    prose = Prose(random.Random(4))
    for _ in range(rounds):
        stories = [Story("reader", time.time()) for _ in range(AGENTS)]
        for turn in range(TURNS + 1):
            spans = []
            for story in stories:
                if turn < TURNS:
                    story.call("read", {"page": turn}, prose.text(RESULT_BYTES))
                else:
                    story.finish()
                spans += story.spans
                story.spans = []
            yield request_of(spans), len(spans)


def run() -> None:
    bodies, sizes = zip(*requests(), strict=True)
    spans, floor = sum(sizes), decode_floor(bodies)
    with server_with_webhook() as (server, _):
        began = time.perf_counter()
        post_all(server.url, bodies, senders=8)
        eventually(lambda: server.get("/api/stats")["spans"] == spans, 300)
        rate = spans / (time.perf_counter() - began)
        wait_until_idle(server)
        sent = sum(map(len, bodies)) / spans
        show("ingest, prompts of up to 100 KB", f"{rate:,.0f} spans/s, {rate / floor:.0%} of their floor")
        show("  bytes a span", f"{sent:,.0f} sent, {stored_bytes(server) / spans:,.0f} on disk")
        show("  peak server memory", f"{peak_memory_mb(server):,.0f} MB")
