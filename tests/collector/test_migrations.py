"""Starting on a ClickHouse server: beside other servers, on a cluster, and where Loopwatch can't run."""

import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest

from loopwatch.config.settings import Settings
from loopwatch.errors import UserError
from loopwatch.server.service import open_stores
from loopwatch_alerts.engine.runtime import lease
from loopwatch_alerts.store.stores import SCHEMAS
from loopwatch_collector.store import schema
from loopwatch_collector.store.clients import QueryFailed
from loopwatch_collector.store.cluster import check_cluster
from loopwatch_collector.store.database import Database
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.migrations import migrate, pending_steps, render, tables_of
from loopwatch_collector.store.searching import Searcher
from loopwatch_collector.store.typed_ids import TypedId
from loopwatch_collector.store.upkeep import DAY
from tests.support.clickhouse_front import relaying, running_front
from tests.support.story import loop
from tests.support.timeline import Timeline

# What ClickHouse 25.8 answers.
BEHIND = b"Code: 517. DB::Exception: Metadata on replica is not up to date with common metadata in Zookeeper."
INACTIVE = b"Code: 341. DB::Exception: Mutation is not finished because some replicas are inactive right now: c."
KILLED = b"Code: 341. DB::Exception: Mutation 0000000001 was killed."
# The steps of version 0.2.0 that undid later ones.
NARROWING = """ALTER TABLE trace_totals MODIFY COLUMN models Array(Tuple(
    model LowCardinality(String), received_ms UInt64, input_tokens UInt64, output_tokens UInt64,
    cost_usd Float64, priced Bool, unpriced Bool, subjects Array(Tuple(attribute String, key String, name String))))"""
OLD_VIEW = "CREATE OR REPLACE VIEW tool_calls AS SELECT service, t.name AS tool FROM trace_totals ARRAY JOIN tools AS t"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with running_front(tmp_path_factory.mktemp("front")) as url:
        yield url


@pytest.fixture
def database(url):
    """With no tables."""
    with closing(Database.server(url)) as database:
        for name in ("schema_versions", *tables_of(SCHEMAS)):
            database.command(f"DROP TABLE IF EXISTS {name}")
        yield database


@pytest.fixture
def relay(url, database):
    with relaying(url) as relay:
        yield relay


@pytest.fixture
def open_at():
    with ExitStack() as stack:
        yield lambda url, **settings: open_stores(Settings(clickhouse_url=url, **settings), stack)


def definitions(database):
    sql = "SELECT create_table_query FROM system.tables WHERE database = currentDatabase() ORDER BY name"
    return database.rows(sql)


def before_call_rows(database):
    migrate(database, SCHEMAS | {"spans": schema.STEPS[: schema.STEPS.index(schema.CALL_ROWS)]})


def assert_works(stores):
    with Timeline(stores, {}) as server:
        assert server.send(loop()).hook.alerts and server.get("/api/overview")["totals"]["spend_usd"] > 0


@pytest.mark.slow
def test_of_servers_that_start_together_one_runs_each_step(relay, database, open_at):
    sent = Counter()
    relay.intercept = lambda text, settings: sent.update(re.findall(r"(?:ALTER TABLE|CREATE OR REPLACE)[^\r]*", text))
    with ThreadPoolExecutor() as servers:
        opened = list(servers.map(open_at, [relay.url] * 3))
    assert set(sent.values()) == {1}
    assert database.value("SELECT count() FROM schema_versions") == sum(map(len, SCHEMAS.values()))
    assert_works(opened[0])


@pytest.mark.slow
def test_a_server_that_lost_its_claim_runs_no_step_that_another_has_run(relay, url, open_at, monkeypatch):
    for name, seconds in (
        ("RENEW_EVERY", 0.3),
        ("LEASE_DURATION", 2),
        ("STALE_CLAIM_TIMEOUT", 2.5),
        ("LOOK_EVERY", 0.05),
    ):
        monkeypatch.setattr(lease, name, seconds)
    frozen, thawed, afterwards = threading.Event(), threading.Event(), []

    def freeze_at_a_step(text, settings):
        if "ADD COLUMN IF NOT EXISTS scopes" in text:
            frozen.set()
        if thawed.is_set():
            afterwards.append(text)
        elif frozen.is_set() and re.search("ALTER TABLE|INSERT INTO notes", text):  # the step, and renewals
            thawed.wait(60)

    relay.intercept = freeze_at_a_step
    with ThreadPoolExecutor() as servers:
        slow = servers.submit(open_at, relay.url)
        try:
            assert frozen.wait(60)
            open_at(url)
        finally:
            thawed.set()
        assert_works(slow.result())
    assert not [text for text in afterwards if re.search("ALTER TABLE|CREATE ", text)]


@pytest.mark.slow
def test_no_step_undoes_a_later_one_when_it_runs_late(database):
    migrate(database, SCHEMAS)
    migrated = definitions(database)
    for statement in (statement for steps in SCHEMAS.values() for step in steps for statement in step):
        with suppress(QueryFailed):  # what it reads may have been dropped
            database.command(render(statement, database))
        assert definitions(database) == migrated, statement


@pytest.mark.parametrize("damage", [NARROWING, OLD_VIEW], ids=["column", "view"])
@pytest.mark.slow
def test_a_store_in_which_an_old_step_ran_late_is_repaired(database, url, open_at, damage):
    before_call_rows(database)
    database.command(damage)
    assert_works(open_at(url))
    assert not pending_steps(database, SCHEMAS)
    assert database.rows("SELECT DISTINCT service, call_id != '' AS has_id FROM tool_calls") == [
        {"service": "shop", "has_id": 1}
    ]


@pytest.mark.slow
def test_the_calls_on_a_long_traces_pages_become_rows_and_stay_findable(database, url, open_at):
    before_call_rows(database)
    database.command(schema.CALL_ROWS[0])
    trace = {"trace_id": "a" * 32, "service": "shop", "user": "ana", "first_received_ms": 1, "received_ms": 3}
    model = ["gpt-4o", 2, 10, 2, 0.5, True, False, [], "desk", "live", "bo", None]
    tool = ["rare", "b" * 16, "call_1", "hash", 7, -1, False, True, False, "", "", 0]
    pages = [{"llm_calls": 3, "models": [model]}, {"page": 1, "models": [model, model]}, {"page": 2, "tools": [tool]}]
    database.insert("trace_totals", [trace | page for page in pages])
    open_at(url)
    assert database.rows("SELECT llm_calls FROM traces") == [{"llm_calls": 3}]
    assert (
        database.rows("SELECT service, user, cost_usd FROM model_calls")
        == [{"service": "desk", "user": "bo", "cost_usd": 0.5}] * 3
    )
    assert database.rows("SELECT service, user, tool, duration_ms, repeated FROM tool_calls") == [
        {"service": "shop", "user": "ana", "tool": "rare", "duration_ms": None, "repeated": True}
    ]
    searcher = Searcher(database)
    found = [*searcher.named("tool", TypedId.of("rare"), 5), *searcher.labels("user", TypedId.of("bo"), 5)]
    assert [row["id"] for row in found] == ["rare", "bo"]


def test_totals_of_the_first_format_are_read_after_the_upgrade(database, url, open_at):
    migrate(database, {part: steps[:1] for part, steps in SCHEMAS.items()})
    call = ["gpt-4o", 1, 10, 2, 0.5, True, False]
    database.insert("trace_totals", [{"service": "shop", "user": "ana", "models": [call]}])
    open_at(url)
    assert database.rows("SELECT service, user, cost_usd FROM model_calls") == [
        {"service": "shop", "user": "ana", "cost_usd": 0.5}
    ]


@pytest.mark.slow
def test_an_alter_that_meets_a_replica_that_is_behind_is_sent_again(relay, open_at):
    tries = Counter()

    def behind_twice(text, settings):
        if alter := re.search(r"ALTER TABLE[^\r]*", text):
            tries[alter[0]] += 1
            return (500, BEHIND) if tries[alter[0]] <= 2 else None
        return None

    relay.intercept = behind_twice
    assert_works(open_at(relay.url))
    assert set(tries.values()) == {3}


@pytest.mark.slow
def test_with_a_replica_down_a_server_migrates_erases_and_expires(relay, database, open_at):
    waits = set()

    def after_doing_it(text, settings, answer):
        if re.search("ALTER TABLE|CREATE ", text):
            names = "alter_sync", "replication_wait_for_inactive_replica_timeout", "distributed_ddl_output_mode"
            waits.add(tuple(map(settings.get, names)))
        return (500, INACTIVE) if "ALTER TABLE" in text and answer[0] == 200 else answer

    relay.rewrite = after_doing_it
    with Timeline(open_at(relay.url), {}) as server:
        server.send(erased := loop(), loop())
        assert server.http.post("/api/erase", json={"kind": "trace", "name": erased.trace_id}).json()["alerts"] == 1
        server.wait(32 * DAY).alerting.expire()
        assert (server.alerts, server.stores.spans.count()) == ([], 0)
        assert waits == {("2", "0", "throw_only_active")}
        relay.intercept = lambda text, settings: (500, KILLED)
        with pytest.raises(StoreError, match="killed"):
            server.stores.database.command("ALTER TABLE notes DELETE WHERE 0")


def test_too_old_a_version_is_refused(relay, database, open_at):
    relay.intercept = lambda text, settings: (200, b"25.3.6.56\tUTC\n") if "SELECT version()" in text else None
    with pytest.raises(UserError, match=r"it is version 25\.3\.6\.56; Loopwatch needs 25\.8 or later"):
        open_at(relay.url)
    assert not definitions(database)


@pytest.mark.slow
def test_a_cluster_of_several_shards_is_refused(tmp_path, open_at):
    shard = "<shard><replica><host>127.0.0.1</host><port>9000</port></replica></shard>"  # listed, and never reached
    (tmp_path / "server.xml").write_text(f"""<clickhouse><macros><cluster>main</cluster></macros><remote_servers>
        <main>{shard * 2}</main><default>{shard * 3}</default><small>{shard}</small></remote_servers></clickhouse>""")
    with running_front(tmp_path) as url:
        for cluster, shards in ("main", 2), ("{cluster}", 2), (None, 3):
            with pytest.raises(UserError, match=f"its cluster has {shards} shards"):
                open_at(url, clickhouse_cluster=cluster, clickhouse_replicated=True)
        with closing(Database.server(url, "small")) as database:
            check_cluster(database)
            assert not definitions(database)


@pytest.mark.slow
def test_tables_that_are_not_replicated_as_the_settings_say_are_refused(relay, open_at):
    open_at(relay.url)
    with pytest.raises(UserError, match="made without replication"):
        open_at(relay.url, clickhouse_cluster="main")
    relay.rewrite = lambda text, settings, answer: (200, answer[1].replace(b'"MergeTree', b'"ReplicatedMergeTree'))
    with pytest.raises(UserError, match="set clickhouse_cluster or clickhouse_replicated"):
        open_at(relay.url)


def test_a_database_with_anothers_table_under_one_of_our_names_is_refused_untouched(database, url, open_at):
    database.command("CREATE TABLE otel_traces (TraceId String) ENGINE = MergeTree ORDER BY TraceId")
    before = definitions(database)
    with pytest.raises(UserError, match="already has otel_traces, which Loopwatch did not make"):
        open_at(url)
    assert definitions(database) == before
