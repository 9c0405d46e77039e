"""`retention.max_gb`, on embedded chDB and through the real HTTP client."""

import base64
import random

import pytest

from loopwatch.config.settings import Settings
from loopwatch_collector.store.upkeep import DAY
from tests.support.disks import disk_with_free
from tests.support.story import Story, loop
from tests.support.timeline import empty

MB = 10**6
LIMIT = {"max_gb": 0.002}


@pytest.fixture(params=["embedded_stores", "server_stores"])
def stores(request):
    return empty(request.getfixturevalue(request.param))


def bulky(size, chance):
    """A loop with about so many bytes of content that can't be compressed."""
    story = loop()
    story.spans[-1].attributes["attachment"] = base64.b64encode(chance.randbytes(size)).decode()
    return story


def send_bulky(server, count, size=200_000):
    chance = random.Random(server.now)
    stories = [bulky(size, chance) for _ in range(count)]
    for story in stories:
        server.post(story)
        server.now += 1
    server.wait(1)
    return stories


def size_of(server):
    return sum(table["bytes"] for table in server.stores.upkeep.sizes())


def with_content(server, stories):
    kept = {span.trace_id for span in server.stores.spans.content_of([story.trace_id for story in stories])}
    return [story.trace_id in kept for story in stories]


def set_limit(server, **retention):
    server.service.apply(Settings.model_validate(dict(server.service.settings) | {"retention": retention}))
    server.service.size_limit.enforce()


def test_the_limit_holds_after_every_request_of_one_day_and_the_oldest_content_goes_first(start):
    server, chance, stories = start(retention=LIMIT), random.Random(1), []
    for _ in range(25):
        stories.append(bulky(chance.choice([10_000, 200_000, 400_000]), chance))
        server.post(stories[-1])
        server.now += 0.01
        assert size_of(server) <= 2 * MB
    kept = with_content(server, stories)
    assert kept == sorted(kept) and not kept[0] and size_of(server) > MB
    assert len(server.wait(1).hook.alerts) == 25


@pytest.mark.slow
def test_a_new_limit_splits_a_merged_part_and_says_so_everywhere(start, caplog):
    server = start()
    stories = send_bulky(server, 15)
    server.stores.database.command("OPTIMIZE TABLE span_content FINAL")
    assert "cut short" not in server.page("/status") and 'cut_short{kind="content"} 0' in server.page("/metrics")
    set_limit(server, **LIMIT)
    assert MB < size_of(server) <= 2 * MB and "deleting its oldest content" in caplog.text
    kept = with_content(server, stories)
    assert kept == sorted(kept)

    server.restart(retention=LIMIT)
    oldest, newest = (
        server.page(f"/alerts/{alert['id']}")
        for story in (stories[0], stories[-1])
        for alert in server.alerts
        if alert["trace_id"] == story.trace_id
    )
    assert "Deleted early, to keep the store within retention.max_gb." in oldest
    assert "Deleted early" not in newest and "Nothing found." in newest
    assert "the oldest content was received" in server.page("/status") and " of 2 MB" in server.page("/status")
    metrics = server.page("/metrics")
    assert 'cut_short{kind="content"} 1' in metrics and 'cut_short{kind="facts"} 0' in metrics
    assert server.get("/healthz")["problems"] == []
    assert "cut short" not in server.wait(8 * DAY).page("/status")


@pytest.mark.slow
def test_facts_go_last_and_never_before_they_are_judged(start, caplog):
    server, old = start(), [Story().call().finish() for _ in range(100)]
    server.send(*old).wait(40, every=10).wait(DAY)
    server.post(waiting := loop())
    set_limit(server, max_gb=1e-9)
    assert "Traces are kept for 30 days. Those from before" in server.http.get(f"/traces/{old[0].trace_id}").text
    assert server.stores.spans.count() == 8 and "spans that wait to be judged" in caplog.text
    assert "loopwatch_store_over_limit 1" in server.page("/metrics")
    status = server.page("/status")
    assert "The store is over" in status and "Costs and budgets leave out earlier ones" in status
    assert all("were deleted early" in server.page(f"{path}?range=7d") for path in ("/", "/cost", "/tools", "/traces"))
    assert "were deleted early" not in server.page("/cost?range=1h")
    assert [alert["trace_id"] for alert in server.wait(1).hook.alerts] == [waiting.trace_id]
    set_limit(server, max_gb=1)
    assert not server.get("/api/status")["storage"]["is_over_limit"]


def test_a_table_that_is_not_loopwatchs_costs_no_content(start, stores):
    server = start(retention=LIMIT)
    try:
        stores.database.command(
            "CREATE TABLE other ENGINE = MergeTree ORDER BY () AS SELECT randomString(1000000) AS text FROM numbers(3)"
        )
        assert with_content(server, send_bulky(server, 2)) == [True, True]
    finally:
        stores.database.command("DROP TABLE IF EXISTS other")


@pytest.mark.slow
@pytest.mark.parametrize("stores", ["embedded_stores"], indirect=True)
def test_a_limit_makes_room_on_a_full_disk(start):
    server = start()
    send_bulky(server, 15)
    with disk_with_free(server.stores, lambda: 16 * 2**20 + 2.5 * MB - size_of(server)):
        assert server.http.post("/v1/traces", json=loop().otlp()).status_code == 503
        set_limit(server, **LIMIT)
        assert len(server.send(loop()).alerts) == 16
