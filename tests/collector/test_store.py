"""Each test runs on embedded chDB, and through the real HTTP client."""

import pytest
from fastapi.routing import iter_route_contexts

from loopwatch_alerts.store.stores import SCHEMAS
from loopwatch_collector.store.database import Database
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.migrations import migrate, render
from loopwatch_collector.store.runs import EMBEDDED_KEYS_AT_ONCE
from tests.support.parity import assert_agrees_with_check
from tests.support.recordings import EXPECTED, load, name_of
from tests.support.story import NOON, Story, loop, new_id
from tests.support.timeline import empty

DAY = 86_400


@pytest.fixture(params=["embedded_stores", "server_stores"])
def stores(request):
    return empty(request.getfixturevalue(request.param))


def rows_by_table(stores):
    return {table["table"]: table["rows"] for table in stores.upkeep.sizes() if table["rows"]}


@pytest.mark.slow
def test_the_server_gives_what_check_gives_on_every_recording(start):
    """test_engine.py varies the order of arrival. This varies the store, and also compares ids and each trace."""
    server, spans = start(), [span for case in EXPECTED for span in load(name_of(case))]
    expected = assert_agrees_with_check(server.send(spans).wait(11), spans)
    assert sorted(alert["id"] for alert in server.alerts) == sorted(alert["id"] for alert in expected["alerts"])
    for trace in expected["traces"]:
        assert trace.items() <= server.get(f"/api/traces/{trace['trace_id']}").items()
    for page in (
        "/",
        "/alerts",
        "/traces?tool=lookup_orders",
        "/tools",
        "/tools/calls?tool=get_ticket",
        "/cost",
        "/status",
    ):
        assert "Loopwatch" in server.page(page)


@pytest.mark.parametrize("scope", [{}, {"service": "shop", "environment": "prod"}], ids=["all", "scoped"])
def test_every_route_that_reads_answers(start, scope):
    server, story = start(), loop()
    [alert] = server.send(story).alerts
    names = {"alert_id": alert["id"], "problem_id": alert["problem_id"]}
    names |= {"trace_id": story.trace_id, "span_id": story.spans[1].span_id}
    query = scope | {"q": story.call_id, "tool": "search"}
    routes = (route for route in iter_route_contexts(server.http.app.routes) if "GET" in (route.methods or ()))
    paths = [
        route.path.format(**names, name="slack" if "/channels/" in route.path else "tool_loop")
        for route in routes
        if not route.path.startswith(("/v1/", "/mcp"))
    ]
    answers = {path: server.http.get(path, params=query, follow_redirects=True).status_code for path in paths}
    assert len(answers) > 40 and {path: code for path, code in answers.items() if code != 200} == {}


@pytest.mark.slow
def test_a_replay_is_found_among_more_call_ids_than_one_query_takes(start):
    first = Story().call("refund").finish()
    busy = Story(at=NOON + 60)
    ids = [first.call_id, *(f"call_{new_id(24)}" for _ in range(EMBEDDED_KEYS_AT_ONCE))]
    busy.think(*({"type": "tool_call", "id": each, "name": "refund", "arguments": {"q": "order"}} for each in ids))
    busy.tool, busy.call_id = first.tool, first.call_id
    assert [alert["cause"] for alert in start().send(first).send(busy.execute()).alerts] == ["replayed"]


def test_a_span_sent_again_on_another_day_counts_once(start):
    server, story = start(), loop()
    server.send(story).wait(DAY).send(story).wait(1)
    assert server.get("/api/stats") == {"spans": 8}
    assert server.get("/api/cost", range="7d")["rows"][0]["llm_calls"] == 4
    assert len(server.hook.alerts) == 1


@pytest.mark.parametrize("at", [0, 4_400_000_000], ids=["1970", "2109"])
def test_retention_goes_by_the_time_received_and_really_deletes(start, at):
    server = start()
    story = loop(at=at)
    [alert] = server.send(story).alerts
    server.http.post(f"/api/alerts/{alert['id']}/acknowledge")
    server.wait(6.9 * DAY).alerting.expire()
    assert "Nothing found." in server.page(f"/alerts/{alert['id']}")

    server.wait(1.1 * DAY).alerting.expire()
    assert "span_content" not in rows_by_table(server.stores)
    assert "Expired or erased: content is kept for 7 days." in server.page(f"/alerts/{alert['id']}")
    assert server.get(f"/api/traces/{story.trace_id}")["llm_calls"] == 4

    server.wait(23 * DAY).alerting.expire()
    assert rows_by_table(server.stores).keys() == {"schema_versions", "notes"}
    assert not server.stores.acknowledgements.history.of([alert["id"]])


@pytest.mark.parametrize("kind", ["trace", "conversation", "service"])
def test_erasing_takes_one_and_leaves_the_rest(start, kind):
    server, gone, kept = start(), loop(service="gone", conversation="chat-1"), loop(conversation="chat-2")
    server.send(gone, kept)
    name = {"trace": gone.trace_id, "conversation": "chat-1", "service": "gone"}[kind]
    assert server.http.post("/api/erase", json={"kind": kind, "name": name}).json() == {"traces": 1, "alerts": 1}
    server.restart()
    assert [alert["trace_id"] for alert in server.wait(1).alerts] == [kept.trace_id]
    for table in ("span_facts", "span_content", "trace_keys", "trace_totals", "alert_records", "deliveries"):
        assert server.stores.database.rows(f"SELECT DISTINCT service FROM {table}") == [{"service": "shop"}]


def test_a_server_that_keeps_no_content_alerts_all_the_same(start):
    server = start(store_content=False)
    [alert] = server.send(
        Story().user("my secret").call(arguments={"q": "a secret"}, error="secret too", times=3)
    ).alerts
    assert alert["cause"] == "repeated_error"
    assert b"secret" not in server.stores.database.raw("SELECT * FROM span_content, span_facts", "TabSeparated")
    assert "this server keeps none" in server.page(f"/alerts/{alert['id']}")


def test_the_otel_traces_view_has_the_collectors_shape(start):
    server, spans = start(), load("recordings/autogen-openinference/error_loop")
    server.post(spans)
    span = next(span for span in spans if span.events)
    [row] = server.stores.database.rows(
        "SELECT *, toUnixTimestamp64Nano(Timestamp) AS ns FROM otel_traces WHERE SpanId = {id:String}", id=span.span_id
    )
    assert (row["TraceId"], row["ParentSpanId"], row["SpanName"]) == (span.trace_id, span.parent_id, span.name)
    assert (row["ns"], row["Duration"], row["StatusCode"]) == (span.start, span.end - span.start, "Error")
    assert (row["SpanAttributes"], row["Events.Name"]) == (span.attributes, [event.name for event in span.events])
    assert row["ResourceAttributes"]["service.name"] == row["ServiceName"]
    tokens = "SELECT max(SpanAttributes['llm.token_count.prompt']) FROM otel_traces"
    assert server.stores.database.value(tokens) == "1000"


def test_the_otel_traces_view_shows_a_span_once_however_often_it_was_sent(start):
    server, story = start(), loop()
    server.post(story)
    server.now += DAY
    server.post(story, loop())
    database, of_trace = server.stores.database, f"FROM otel_traces WHERE TraceId = '{story.trace_id}'"
    assert database.value(f"SELECT count() {of_trace}") == 8
    plan = database.raw(f"EXPLAIN indexes = 1 SELECT SpanName {of_trace}", "TabSeparatedRaw").decode()
    assert story.trace_id in plan.partition("PrimaryKey")[2]


def test_a_later_migration_runs_once_and_an_older_version_then_refuses_the_store(stores):
    database = stores.database
    step = ["CREATE TABLE later {on_cluster} (n UInt8) ENGINE = {replicated}MergeTree ORDER BY n"]
    newer = {**SCHEMAS, "spans": [*SCHEMAS["spans"], step]}
    try:
        migrate(database, newer)
        migrate(database, newer)
        assert database.value("EXISTS TABLE later")
        with pytest.raises(StoreError, match="newer Loopwatch"):
            migrate(database, SCHEMAS)
    finally:
        database.command("DROP TABLE IF EXISTS later")
        database.delete("schema_versions", "part = 'spans' AND version = {version:UInt32}", version=len(newer["spans"]))


def test_a_cluster_gets_replicated_tables_in_sql_that_parses(stores):
    cluster = Database.server("http://unused", "main")
    for statement in (render(each, cluster) for steps in SCHEMAS.values() for step in steps for each in step):
        formatted = stores.database.value("SELECT formatQuery({text:String})", text=statement)
        is_local = formatted.startswith("CREATE") or "MODIFY SETTING" in formatted  # replicas share all else
        assert ("ON CLUSTER main" in formatted) == is_local
        assert not formatted.startswith("CREATE TABLE") or "ENGINE = Replicated" in formatted
