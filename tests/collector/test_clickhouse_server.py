"""What only a ClickHouse server does: it hangs, withholds grants, and has replicas that lag."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from loopwatch.config.settings import Settings
from loopwatch.server.service import open_stores
from loopwatch_collector.store import database as database_module
from loopwatch_collector.store import schema, watchdog
from loopwatch_collector.store.database import Database
from loopwatch_collector.store.errors import StoreError
from tests.support.clickhouse_front import relaying, running_front
from tests.support.servers import eventually
from tests.support.story import loop
from tests.support.timeline import Timeline, empty

ROOT = Path(__file__).parents[2]
DAY = 86_400
DOCUMENTED_GRANTS = [
    grant.replace("loopwatch.*", "default.*")
    for grant in re.findall(r"^(GRANT .*) TO loopwatch;", (ROOT / "docs/clickhouse.md").read_text(), re.M)
]
MIN_GRANTS = ["GRANT SELECT, INSERT, ALTER TABLE, CREATE TABLE, CREATE VIEW ON default.*"]


@pytest.fixture
def relay(clickhouse_url):
    with relaying(clickhouse_url) as relay:
        yield relay


@pytest.fixture
def stores(relay):
    with ExitStack() as stack:
        yield empty(open_stores(Settings(clickhouse_url=relay.url), stack))


def tables_with_rows(stores):
    return {table["table"] for table in stores.upkeep.sizes()}


@pytest.mark.slow
def test_while_clickhouse_hangs_everything_answers_and_afterwards_nothing_is_lost(start, relay):
    server, story, thawed = start(admin_token="admin"), loop(), threading.Event()
    server.http.post("/login", data={"token": "admin"})
    bearer = {"Authorization": "Bearer admin"}
    relay.intercept = lambda text, settings: thawed.wait(60) and None
    with ThreadPoolExecutor(6) as callers:
        asked = [
            callers.submit(server.http.post, "/v1/traces", json=story.otlp()),
            callers.submit(server.http.get, "/healthz"),
            callers.submit(server.http.get, "/"),
            callers.submit(server.http.get, "/status", headers=bearer),
            callers.submit(server.http.get, "/api/alerts", headers=bearer),
            callers.submit(server.http.get, "/metrics", headers=bearer),
        ]
        try:
            answers = [each.result(30) for each in asked]
        finally:
            thawed.set()
    assert [answer.status_code for answer in answers] == [503, 503, 503, 503, 503, 200]
    assert "ClickHouse does not answer" in answers[0].text and "loopwatch_ingested_spans" in answers[-1].text

    assert any(server.http.get("/healthz").is_success for _ in range(50))
    assert [alert["count"] for alert in server.send(story).alerts] == [3]


@pytest.mark.slow
def test_long_work_finishes_on_a_server_that_answers_but_a_stuck_insert_does_not_wait(stores, relay, monkeypatch):
    monkeypatch.setattr(database_module, "SMALL_INSERT_TIMEOUT", 1)
    longer_than_a_hang = watchdog.PROBE_AFTER + watchdog.HUNG_AFTER + 1

    def slow(text, settings):
        if "notes" in text:
            time.sleep(longer_than_a_hang)
        return (500, b"") if "INSERT" in text else None

    relay.intercept, database = slow, stores.database
    with ThreadPoolExecutor() as callers:
        read = callers.submit(database.value, "SELECT count() FROM notes")
        mutation = callers.submit(database.command, "ALTER TABLE notes DELETE WHERE kind = 'none'")
        with pytest.raises(StoreError, match="timed out"):
            database.insert("notes", [{"kind": "none"}])
        assert (read.result(), mutation.result()) == (0, None)


@pytest.mark.slow
@pytest.mark.parametrize("grants", [DOCUMENTED_GRANTS, MIN_GRANTS], ids=["documented", "fewest"])
def test_a_user_with_only_these_grants_is_healthy_and_drops_partitions_of_any_size(tmp_path, grants, caplog):
    with running_front(tmp_path, grants=grants) as url, ExitStack() as stack:
        stores = open_stores(Settings(clickhouse_url=url), stack)
        assert ("DROP VIEW" in caplog.text) == (grants is MIN_GRANTS)
        server, erased = stack.enter_context(Timeline(stores, {})), loop()
        assert len(server.send(loop(), erased).alerts) == 2
        assert server.get("/healthz")["status"] == "ok" and "span_content" in server.page("/status")
        assert stores.user_sql.rows("SELECT count() AS n FROM traces") == [{"n": 2}]
        assert server.http.post("/api/erase", json={"kind": "trace", "name": erased.trace_id}).json()["traces"] == 1
        with pytest.raises(StoreError, match="ACCESS_DENIED"):
            stores.database.command("TRUNCATE TABLE span_facts")
        stores.expire(server.now + 32 * DAY, 7, 30)
        assert tables_with_rows(stores) <= {"schema_versions", "notes"}


def test_a_view_that_could_not_be_replaced_is_replaced_at_a_later_start(stores, relay):
    database, denied = stores.database, (500, b"Code: 497. DB::Exception: Not enough privileges. (ACCESS_DENIED)")
    step = f"part = 'spans' AND version = {schema.STEPS.index(schema.REPLACE_VIEWS) + 1}"
    database.delete("schema_versions", step)
    for refuses in (True, False):
        relay.intercept = lambda text, settings, refuses=refuses: denied if refuses and "REPLACE VIEW" in text else None
        with ExitStack() as stack:
            open_stores(Settings(clickhouse_url=relay.url), stack)
        assert database.value(f"SELECT count() FROM schema_versions WHERE {step}") == (not refuses)


@pytest.mark.slow
def test_a_day_that_cannot_be_dropped_costs_no_other_day_or_table(start, relay):
    server = start()
    stuck = int(server.now // DAY)
    server.send(loop()).wait(DAY).send(loop())
    refusal = 500, b"Code: 242. DB::Exception: Table is in readonly mode. (TABLE_IS_READ_ONLY)"
    relay.intercept = lambda text, settings: (
        refusal if re.search(f"span_content +DROP PARTITION {stuck}", text) else None
    )
    with pytest.raises(StoreError, match="readonly"):
        server.stores.upkeep.expire(server.now + 32 * DAY, 7, 30)
    assert server.stores.database.rows("SELECT DISTINCT _partition_id AS day FROM span_content") == [
        {"day": str(stuck)}
    ]
    assert not tables_with_rows(server.stores) & {"span_facts", "trace_keys", "trace_totals"}


@pytest.mark.slow
def test_a_server_that_takes_no_insert_and_so_gives_no_lease_still_loses_its_expired_days(start, stores):
    server = start().send(loop()).wait(10)
    server.alerting.expire()
    server.now += 9 * DAY
    floor = ElementTree.parse(ROOT / "docker/clickhouse.xml").find("merge_tree/*").tag
    try:
        for table in ("notes", "span_content"):
            stores.database.command(f"ALTER TABLE {table} MODIFY SETTING {floor} = {2**60}")
        server.restart()
        server.service.start(judges=True)
        eventually(lambda: "span_content" not in tables_with_rows(stores))
        assert not server.alerting.judges
    finally:
        for table in ("notes", "span_content"):
            stores.database.command(f"ALTER TABLE {table} RESET SETTING {floor}")


def test_behind_a_load_balancer_an_alert_is_sent_once(start, relay):
    def replica_that_lags(text, settings):
        is_stale = re.search("FROM (alert_records|deliveries)", text) and not settings.get(
            "select_sequential_consistency"
        )
        return (200, b"") if is_stale else None

    server, story = start(), loop()
    relay.intercept = replica_that_lags
    server.send(story).restart()
    assert len(server.send(story).hook.alerts) == 1


def test_a_cluster_writes_to_a_majority_and_waits_for_a_replica_to_catch_up(stores, relay):
    refusals, written_with = {"INSERT INTO notes": [286, 286], "FROM notes": [289]}, []

    def cluster(text, settings):
        if "INSERT" in text:
            written_with.append((settings.get("insert_quorum"), settings.get("insert_quorum_parallel")))
        return next(
            ((500, b"Code: %d." % codes.pop()) for sql, codes in refusals.items() if sql in text and codes), None
        )

    relay.intercept = cluster
    with closing(Database.server(relay.url, "main")) as database:
        database.insert("notes", [{"kind": "once"}])
        assert database.rows("SELECT kind FROM notes") == [{"kind": "once"}]
    assert written_with == [("auto", "0")] * 3


def test_compose_bounds_every_log():
    services = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
    assert {service["logging"]["driver"] for service in services.values()} == {"local"}
    [mount] = [each for each in services["clickhouse"]["volumes"] if "/etc/clickhouse-server/config.d/" in each]
    config = ElementTree.parse(ROOT / mount.partition(":")[0]).getroot()
    removed = {each.tag.removesuffix("_log") for each in config if each.get("remove")}
    assert removed >= {"query", "text", "trace", "metric", "asynchronous_metric", "part", "processors_profile"}
    assert config.findtext("logger/size") == "20M"
