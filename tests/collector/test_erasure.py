"""An erasure takes all that the pages list under a name, and late spans don't bring it back."""

import threading
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from loopwatch.config.settings import Settings
from loopwatch.server.service import open_stores
from loopwatch_collector.extract.span_facts import read_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.otlp.batch import log_span
from loopwatch_collector.otlp.to_json import write_document
from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.rows import encode
from tests.support.story import NOON, Story, loop, spans_of
from tests.support.timeline import Timeline, empty

DAY = 86_400
SECRET, SERVICE, CHAT = "my diagnosis", "clinic", "chat-of-ada"
each_kind = pytest.mark.parametrize("kind", ["trace", "conversation", "service"])


def private(**options):
    story = Story(SERVICE, conversation=CHAT, **options).user(SECRET)
    story.first_trace = story.trace_id
    return story


def take(story):
    spans, story.spans = story.spans, []
    return spans


def go_on_unnamed(story, after=0):
    """In a new trace, which only a call id ties to the last."""
    story.about = {}
    return story.new_trace(after)


def name_of(kind, story):
    return {"trace": story.first_trace, "conversation": CHAT, "service": SERVICE}[kind]


def erase(server, kind, story):
    return server.http.post("/api/erase", json={"kind": kind, "name": name_of(kind, story)}).raise_for_status().json()


def offer(server, spans, signal="traces"):
    """What the sender is told."""
    answer = server.http.post(f"/v1/{signal}", json=write_document(spans)).raise_for_status().json()
    return answer.get("partialSuccess", {})


def holding(server, *texts):
    """The tables in which any of these can be read."""
    database = server.stores.database
    tables = [row["table"] for row in server.stores.upkeep.sizes()]
    dumps = {table: database.raw(f"SELECT * FROM {table}", "TabSeparated").decode() for table in tables}
    return {table for table, dump in dumps.items() if any(text in dump for text in texts)}


def settle(server, seconds=3):
    server.wait(seconds).stores.eraser.finish(server.now)


def listed(server):
    return {trace["trace_id"] for trace in server.get("/api/traces", range="30d")["traces"]}


def prompt_log(story, time=None):
    span = story.spans[-1]
    time = span.end if time is None else time
    return log_span(span.trace_id, span.span_id, "gen_ai.user.message", time, {"content": SECRET}, {}, span.resource)


@each_kind
@pytest.mark.parametrize("judged", [True, False], ids=["judged", "not judged yet"])
def test_a_split_run_goes_whole_with_its_logs_alerts_and_name(start, kind, judged):
    server, story, kept = start(), private().call(times=3), loop(conversation="other")
    story.spans.append(prompt_log(story.ask("refund", {"order": 1})))
    for _ in range(6):  # further than the engine follows in one step
        go_on_unnamed(story).execute().tell("ok").ask("refund", {"order": story.trace_id})
    story.span("chat", {"gen_ai.operation.name": "chat", "gen_ai.response.id": "resp_Jq3f9ZkLm20XyPq81aBcD"})
    story.new_trace().span("chat", story.spans[-1].attributes)
    server.post(story, kept)
    if judged:
        for alert in server.wait(1).wait(100).alerts:
            server.http.post(f"/api/alerts/{alert['id']}/acknowledge", json={"note": f"about {alert['service']}"})
    assert erase(server, kind, story)["traces"] == 8
    assert not holding(server, SECRET, name_of(kind, story), CHAT, *{span.trace_id for span in story.spans})
    assert [alert["trace_id"] for alert in server.wait(1).alerts] == [kept.trace_id]
    assert listed(server) == {kept.trace_id}


@each_kind
def test_late_spans_and_resent_ones_are_refused_and_counted_after_a_restart(start, kind):
    server, story = start(), private().call()
    sent = take(story)
    erase(server.send(sent), kind, story)
    server.restart()
    story.about, story.now = {}, int((server.now + 1) * 1e9)
    same_trace = take(story.answer())
    new_trace = take(go_on_unnamed(story).execute().tell("ok").ask("search", {"q": 2}))
    server.wait(2)
    told = [offer(server, spans) for spans in (sent, same_trace, new_trace)]
    server.restart()  # the next trace is known only by an id that came in a refused span
    told.append(offer(server, spans_of(story.new_trace().execute().tell("ok").answer())))
    assert [int(each["rejectedSpans"]) for each in told] == [2, 1, 2, 2]
    assert all("erased" in each["errorMessage"] for each in told)
    assert offer(server, [prompt_log(story)], "logs")["rejectedLogRecords"] == "1"
    assert "loopwatch_rejected_spans_total 3.0" in server.page("/metrics")
    assert "loopwatch_ingested_spans_total 0.0" in server.page("/metrics")
    assert not holding(server.wait(1), SECRET, SERVICE, CHAT, story.first_trace)


@pytest.mark.parametrize("kind", ["trace", "service"])
def test_what_came_before_the_span_that_gives_it_away_is_swept_up(start, kind):
    server, story = start(), private().ask("refund", {})
    erase(server.send(take(story)), kind, story)
    story.now = int((server.now + 1) * 1e9)
    [execution] = take(go_on_unnamed(story).execute())
    server.wait(2).send([*story.answer().spans, prompt_log(story)])
    assert holding(server, SECRET)
    assert offer(server, [execution])["rejectedSpans"] == "1"
    settle(server)
    assert not holding(server, SECRET, story.trace_id)


@pytest.mark.slow
def test_an_erased_conversation_stays_refused_until_its_marks_expire(start):
    server, story, other = start(), private().finish(), loop(service=SERVICE, conversation="other")
    erase(server.send(take(story)), "conversation", story)
    later = take(story.new_trace(after=20 * DAY).finish())
    server.wait(20 * DAY).stores.expire(server.now, 7, 30)
    assert offer(server, [*later, *other.spans])["rejectedSpans"] == "2"
    assert listed(server.wait(1)) == {other.trace_id}
    assert len(server.stores.spans.content_of([other.trace_id])) == len(other.spans)
    server.wait(11 * DAY).stores.expire(server.now, 7, 30)
    assert not server.stores.database.rows("SELECT * FROM notes WHERE kind LIKE 'erasure%'")
    assert offer(server, later) == {}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["trace", "service"])
def test_a_later_turn_is_watched_but_keeps_no_content(start, kind):
    server, story = start(), private().finish()
    erase(server.send(take(story)), kind, story)
    told = offer(server.wait(3600), spans_of(story.new_trace(after=4000).call(times=3).finish()))
    assert told.keys() == {"errorMessage"}
    offer(server, [prompt_log(story)], "logs")
    settle(server)
    assert [alert["trace_id"] for alert in server.alerts] == [story.trace_id]
    assert not holding(server, SECRET)


def test_a_trace_takes_the_run_that_its_page_shows_and_the_text_of_later_runs(start):
    server, story = start(), Story(SERVICE, at=NOON - 9000, conversation=CHAT).finish()
    earlier = story.trace_id
    story.first_trace = story.new_trace(after=4000).user(SECRET).finish().trace_id
    story.new_trace(after=60).finish().new_trace(after=4000).finish()
    shown = server.send(story).get(f"/api/traces/{story.first_trace}")["run"]
    assert erase(server, "trace", story)["traces"] == len(shown) == 2
    settle(server, 700)
    assert listed(server) == {earlier, story.trace_id}
    assert not holding(server, SECRET, *shown)
    assert server.stores.spans.content_of([earlier])


def test_another_conversation_that_was_given_the_same_response_stays(start):
    server, other = start(), Story(SERVICE, at=NOON - 4000, conversation="other").ask("search", {})
    story = private().ask("search", {}, other.call_id)
    assert erase(server.send(take(other), story), "conversation", story)["traces"] == 1
    server.send(other.execute())
    settle(server)
    assert listed(server) == {other.trace_id}


@pytest.mark.slow
@pytest.mark.parametrize("clock", ["right", "1970"])
def test_an_erased_service_that_keeps_running_is_watched_again(start, clock):
    server, story = start(), private(at=NOON if clock == "right" else 100).finish()
    erase(server.send(story), "service", story)
    held_back = private(at=NOON + 5 if clock == "right" else 105)
    held_back.about = {}
    assert offer(server.wait(5), spans_of(held_back.finish()))["rejectedSpans"] == "2"
    server.wait(1 if clock == "right" else DAY)
    new = loop(service=SERVICE, at=server.now if clock == "right" else DAY)
    assert offer(server, [replace(prompt_log(new, time=0), body={"content": "Hello"})], "logs") == {}
    server.send(new)
    for seconds in (3, 700):
        settle(server, seconds)
    assert [alert["trace_id"] for alert in server.alerts] == [new.trace_id]
    assert listed(server) == {new.trace_id}
    assert "Nothing found." in server.page(f"/alerts/{server.alerts[0]['id']}")


@pytest.mark.parametrize("kind", ["conversation", "service"])
def test_a_trace_of_two_services_goes_with_the_one_that_it_is_listed_under(start, kind):
    server, story = start(), private().call()
    story.resource, story.about = {"service.name": "gateway"}, {}
    server.send(take(story.span("POST /chat", {"http.request.body": SECRET})))
    erase(server, kind, story)
    assert offer(server, spans_of(story.span("POST /chat", {"http.request.body": SECRET})))["rejectedSpans"] == "1"
    assert not holding(server, SECRET, story.trace_id)


def test_another_services_trace_loses_only_the_erased_spans_and_is_counted_anew(start):
    server, story = start(), Story("shop").call()
    story.first_trace, story.resource = story.trace_id, {"service.name": SERVICE}
    server.send(take(story.user(SECRET).call("diagnose", {})))
    erase(server, "service", story)
    story.now = int((server.now + 1) * 1e9)
    assert offer(server, take(story.answer()))["rejectedSpans"] == "1"
    settle(server)
    assert [(t["service"], t["llm_calls"]) for t in server.get("/api/traces")["traces"]] == [("shop", 1)]
    assert not holding(server, SECRET, SERVICE, "diagnose")
    story.resource = {"service.name": "shop"}
    assert offer(server, take(story.end())) == {}


@each_kind
def test_alerts_that_name_it_go_too(start, kind):
    rules = [
        {"name": "by_chat", "spend_by": "conversation", "above": 0.0001},
        {"name": "by_service", "spend_by": "service", "above": 0.0001},
        {"name": "by_query", "sql": "SELECT service, conversation, trace_id FROM traces"},
    ]
    server, story = start(custom_rules=rules), private().finish()
    assert len(server.send(story, Story(conversation="other").finish()).wait(60).alerts) == 6
    erase(server, kind, story)
    assert not holding(server.wait(60), name_of(kind, story), story.trace_id)
    assert len([alert for alert in server.alerts if alert["service"] == "shop"]) == 3


@pytest.mark.parametrize("kind", ["conversation", "service"])
def test_spans_that_are_being_stored_during_the_command_go_too(start, kind, monkeypatch):
    server, story = start(), private().call()
    server.send(take(story))
    inserting, may_finish, insert = threading.Event(), threading.Event(), server.stores.spans.insert

    def slow_insert(*arguments):
        inserting.set()
        may_finish.wait(10)
        insert(*arguments)

    monkeypatch.setattr(server.stores.spans, "insert", slow_insert)
    server.now += 1
    threads = [threading.Thread(target=offer, args=[server, spans_of(go_on_unnamed(story).execute().answer())])]
    threads[0].start()
    assert inserting.wait(10)
    threads.append(threading.Thread(target=erase, args=[server, kind, story]))
    threads[1].start()
    threads[1].join(0.3)
    may_finish.set()
    for thread in threads:
        thread.join()
    assert not holding(server, SECRET, story.trace_id)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "table"), [("trace", "span_facts"), ("conversation", "span_facts"), ("service", "alert_records")]
)
def test_an_erasure_that_was_cut_short_is_finished_without_its_name(start, kind, table, monkeypatch):
    server, story = start(), private().call(times=3).ask("refund", {})
    server.send(go_on_unnamed(story).execute().answer()).wait(100)
    delete = server.stores.database.delete

    def fail_on_one(name, *arguments, **parameters):
        if name == table:
            raise StoreError("the store went away")
        delete(name, *arguments, **parameters)

    with monkeypatch.context() as patch:
        patch.setattr(server.stores.database, "delete", fail_on_one)
        assert server.http.post("/api/erase", json={"kind": kind, "name": name_of(kind, story)}).status_code == 503
    assert table in holding(server, story.first_trace)
    server.restart()
    settle(server, 5 * DAY)
    assert not holding(server, SECRET, SERVICE, CHAT, story.first_trace, story.trace_id)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["conversation", "service"])
def test_any_receiver_takes_the_command_and_what_another_writes_back_is_swept(server_stores, clickhouse_url, kind):
    with ExitStack() as closing:
        engine = closing.enter_context(Timeline(empty(server_stores), {}))
        receiver = closing.enter_context(Timeline(open_stores(Settings(clickhouse_url=clickhouse_url), closing), {}))
        story, kept, erased = private().call(times=3), loop(), engine.stores.erasures.follow()
        engine.send(take(story), kept)
        assert not erased.refresh()
        tables = ("span_facts", "span_content", "trace_totals", "trace_keys", "alert_records", "deliveries")
        database = engine.stores.database
        in_flight = {t: database.raw(f"SELECT * FROM {t} WHERE service = '{SERVICE}'", "Native") for t in tables}
        receiver.now = engine.now
        assert erase(receiver, kind, story) == {"traces": 1, "alerts": 1}

        assert erased.refresh() and not erased.refresh()
        assert erased.took(story.trace_id, SERVICE, NOON) and not erased.took(kept.trace_id, "shop", NOON)
        assert offer(engine, spans_of(story.finish()))["rejectedSpans"] == "2"
        for table, rows in in_flight.items():
            database.insert_native(table, [rows])
        assert holding(engine, SERVICE) == set(tables)
        engine.stores.eraser.finish(engine.now + 3)
        assert not holding(engine, SECRET, SERVICE, CHAT, story.trace_id)
        assert [alert["trace_id"] for alert in engine.alerts] == [kept.trace_id]


@pytest.mark.slow
def test_a_conversation_that_keeps_sending_piles_up_no_records(start):
    server, story = start(), private().finish()
    erase(server.send(take(story)), "conversation", story)
    for _ in range(5):
        offer(server, take(story.new_trace().finish()))
    for seconds in (1, 2, 10, 60, 600):
        settle(server, seconds)
    server.stores.expire(server.now, 7, 30)
    assert len(server.stores.erasures.records.keys()) == 2
    story.about = {}
    assert offer(server, take(story.answer()))["rejectedSpans"] == "1"


def test_a_name_that_the_store_shortens_is_erased_by_its_full_spelling(start):
    server, name = start(), "é" * 300
    server.send(Story(conversation=name).finish())
    assert server.http.post("/api/erase", json={"kind": "conversation", "name": name}).json()["traces"] == 1


def test_ingest_asks_the_embedded_store_nothing_about_erasures(start, monkeypatch):
    server, queries = start().send(loop()), []
    monkeypatch.setattr(server.stores.database, "raw", lambda sql, *_, **__: queries.append(sql))
    server.post(loop())
    monkeypatch.undo()
    assert queries == []


@settings(max_examples=25)
@given(st.lists(st.tuples(st.text(), st.sampled_from([0, 100, 20_000]), st.booleans()), min_size=1, max_size=5))
def test_leaving_rows_out_equals_never_encoding_them(turns):
    story = Story()
    for text, padding, _ in turns:
        story.user(text + "x" * padding).answer()
    facts, chosen = read_facts(Hasher(None), story.spans), [index for index, turn in enumerate(turns) if turn[2]]
    expected = encode([story.spans[index] for index in chosen], [facts[index] for index in chosen])
    assert encode(story.spans, facts).only(chosen, with_content=True) == expected
