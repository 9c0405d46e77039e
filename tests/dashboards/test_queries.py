"""The queries, without the web application."""

import json
import tracemalloc
from collections import Counter

import pytest

from loopwatch_collector.otlp import from_json
from loopwatch_collector.runs import content
from loopwatch_collector.store import content as stored_content
from loopwatch_dashboards.queries.alert_details import alert_details
from loopwatch_dashboards.queries.errors import NotFound
from loopwatch_dashboards.queries.trace.download import run_as_otlp
from tests.support.recordings import load
from tests.support.story import Story, loop


def site_of(server):
    return server.http.app.state.site


def test_the_api_has_every_field_of_an_alert_that_a_webhook_gets(start):
    server = start().send(loop())
    [served] = server.alerts
    [stored] = server.stores.alerts.by_id([served["id"]]).values()
    public = json.loads(json.dumps(stored.public(site_of(server).base_url)))
    assert {name: served[name] for name in public} == public


def test_a_download_holds_one_portion_of_its_content_at_a_time(start, monkeypatch):
    monkeypatch.setattr(stored_content, "PORTION_BYTES", 200_000)
    story = Story().user("lorem ipsum " * 20_000)
    for n in range(40):
        story.call(arguments={"q": n}, result=f"Order {n}.")
    pieces = run_as_otlp(site_of(start().send(story.finish())), story.trace_id)
    tracemalloc.start()
    try:
        size = sum(map(len, pieces))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size > 9_000_000
    assert peak < size / 3


@pytest.mark.parametrize("portion", [1, 5000, 2**30])
def test_a_download_has_each_span_and_log_record_once_however_it_is_portioned(start, monkeypatch, portion):
    monkeypatch.setattr(stored_content, "PORTION_BYTES", portion)
    sent = load("recordings/autogen-otel-v2-events/loop")
    server = start().send(sent).send(sent)
    trace_id = server.alerts[0]["trace_id"]
    document = server.get(f"/api/traces/{trace_id}/otlp")
    got = [*from_json.traces_in(document).spans, *from_json.logs_in(document).spans]
    run = server.get(f"/api/traces/{trace_id}")["run"]
    expected = [span for span in sent if span.trace_id in run]
    assert any(span.is_log for span in expected)

    def described(spans):
        return Counter(repr((s.trace_id, s.parent_id, s.name, s.start, s.attributes, s.body)) for s in spans)

    assert described(got) == described(expected)


def test_a_download_of_nothing_is_refused_before_its_first_byte(start):
    with pytest.raises(NotFound):
        run_as_otlp(site_of(start()), "a" * 32)


def test_a_spans_content_is_parsed_once_however_often_it_is_asked_about(start, monkeypatch):
    server = start().send(loop(4))
    parsed, parse = Counter(), content.content_of
    monkeypatch.setattr(content, "content_of", lambda span: parsed.update([span.span_id]) or parse(span))
    assert len(alert_details(site_of(server), server.alerts[0]["id"]).calls) == 4
    assert set(parsed.values()) == {1}
