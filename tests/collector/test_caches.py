"""What the server remembers from one request to the next changes no result, and stays bounded."""

import random

from loopwatch_collector.extract.outcomes import read_outcome
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.identity.recent import RecentDict


def test_an_entry_in_use_outlives_any_number_of_others():
    cache = RecentDict(10)
    cache.remember("in use", 1)
    for number in range(100):
        cache.remember(number, "once")
        assert cache["in use"] == 1 and len(cache) <= 10
    assert (cache[0], cache[99]) == (None, "once")


def test_remembered_facts_equal_fresh_ones():
    chance, hasher = random.Random(1), Hasher()
    texts = ["", " ", "5", '{"q": 1}', '{"q": ', "Nothing found.", "Error: 404", "[redacted]", "still running"]
    for _ in range(300):
        text, flag, error_type = chance.choice(texts), chance.random() < 0.5, chance.choice(["", "TimeoutError"])
        assert hasher.arguments(text, whole=flag) == Hasher().arguments(text, whole=flag)
        remembered, fresh = (read_outcome(h, text, failed=flag, error_type=error_type) for h in (hasher, Hasher()))
        assert remembered == fresh
