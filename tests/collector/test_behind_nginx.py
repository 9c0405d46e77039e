"""ClickHouse behind a real nginx, which by default takes a URL of 8 KB and a body of 1 MB."""

import random
from contextlib import ExitStack

import pytest

from loopwatch.config.settings import Settings
from loopwatch.server.service import open_stores
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.upkeep import DAY
from tests.support.nginx import behind_nginx
from tests.support.story import Story, loop
from tests.support.timeline import empty

pytestmark = pytest.mark.slow


@pytest.fixture
def stores(clickhouse_url, tmp_path):
    with behind_nginx(clickhouse_url, tmp_path) as url, ExitStack() as stack:
        yield empty(open_stores(Settings(clickhouse_url=url), stack))


def test_hundreds_of_runs_are_stored_at_once_and_then_erased_or_expired(start):
    server = start(slack_webhook_url=None)
    stories = [loop(service=service) for service in ("erased", "expired") for _ in range(300)]
    assert len(server.send(*stories).alerts) == 600
    assert server.stores.database.value("SELECT count() FROM span_content") == server.stores.spans.count() == 4800
    erased = server.http.post("/api/erase", json={"kind": "service", "name": "erased"})
    assert erased.json() == {"traces": 300, "alerts": 300}
    server.wait(32 * DAY).alerting.expire()
    assert {table["table"] for table in server.stores.upkeep.sizes()} == {"schema_versions", "notes"}


def test_a_span_that_is_larger_than_the_proxy_takes_is_stored_whole(start):
    server, story = start(), loop()
    story.spans[0].attributes["attachment"] = random.Random(1).randbytes(1_200_000).hex()
    [alert] = server.send(story).alerts
    assert "Nothing found." in server.page(f"/alerts/{alert['id']}")
    assert server.stores.spans.content_of([story.trace_id], [story.spans[0].span_id]) == story.spans[:1]


def test_facts_that_are_larger_than_the_proxy_takes_lose_the_end_of_their_lists(start, caplog):
    server, calls = start(), [{"type": "tool_call", "name": "read", "arguments": {"page": n}} for n in range(12_000)]
    server.post(story := Story().think(*calls))
    [facts] = server.stores.spans.facts_of([story.trace_id])
    assert len(facts.model.requests) == 1000 and "raise its limit" in caplog.text


def test_what_the_proxy_refuses_is_named_as_its_refusal(stores):
    with pytest.raises(StoreError, match=r"^a proxy in front of ClickHouse answered 413 Request Entity Too Large$"):
        stores.database.value("SELECT length({text:String})", text="x" * 2_000_000)
