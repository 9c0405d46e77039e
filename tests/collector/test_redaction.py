"""Spans that lose a secret or an attachment on the server, and are judged as they were sent."""

import base64
import json
import random

import pytest
from msgspec.structs import replace
from pydantic import ValidationError

from loopwatch.config.loading import load_settings
from loopwatch.config.settings import Settings
from loopwatch.sdk.redacting import redaction_of
from loopwatch_collector.extract.no_content import facts_attribute
from loopwatch_collector.extract.span_facts import content_facts_of, content_of
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.model.facts import ContentFacts
from loopwatch_collector.model.orders import key_of
from loopwatch_collector.model.span import Event, Link, Span
from loopwatch_collector.otlp import from_json
from loopwatch_collector.redaction.attachments import MAX_TEXT_LENGTH, OVERSIZED, length_of
from loopwatch_collector.redaction.masker import DEFAULT_REDACTION, Masker
from loopwatch_collector.redaction.spans import Redactor
from tests.alerts.rules.test_budgets import serve, spend, told
from tests.collector.test_erasure import holding
from tests.collector.test_masking import drawn, jwt
from tests.support.recordings import EXPECTED, load, name_of
from tests.support.story import Story, fired, loop, report

KEY, CARD = "sk-" + drawn(48), "4242 4242 4242 4242"
REDACTOR = Redactor(Hasher(), Masker(DEFAULT_REDACTION, "t0ken"))


def picture(seed, size=1_000_000):
    return base64.b64encode(random.Random(seed).randbytes(size)).decode()


def with_secrets_everywhere():
    story = Story(user=jwt(), process_command_args=["agent.py", f"--api-key={KEY}"]).user(f"My card is {CARD}")
    story.call("pay", {"card": CARD, "password": "hunter22"}, error=f"401 for key {KEY}", times=3)
    story.span(f"GET /pay?key={KEY}", {"db.password": "hunter22"})
    event, link = Event(f"retry {KEY}", 0, {"exception.message": KEY}), Link("a" * 32, "b" * 16, {"why": KEY})
    story.spans[-1] = replace(story.spans[-1], events=(event,), links=(link,))
    body = {"role": "user", "content": KEY}
    story.spans.append(Span(story.trace_id, "c" * 16, story.root, "gen_ai.user.message", is_log=True, body=body))
    return story.finish()


def test_no_secret_is_stored_or_shown_and_the_same_alert_fires(start):
    server, story = start(), with_secrets_everywhere()
    [alert] = server.send(story).alerts
    assert [(alert["rule"], alert["cause"], alert["count"])] == fired(story)
    for secret in (KEY, CARD, "hunter22", story.about["user.id"][-30:]):
        assert not holding(server, secret)
    assert "[masked card number " in server.page(f"/alerts/{alert['id']}")
    download = server.http.get(f"/api/traces/{story.trace_id}/otlp").content
    assert fired(from_json.read_traces(download).spans) == fired(story)


def test_calls_that_differ_only_in_a_secret_are_no_loop(start):
    story = Story()
    for nth in range(5):
        story.call("check_key", {"password": f"hunter{nth}"}, result=f"Valid: sk-{drawn(48)}")
    assert start().send(story.finish()).alerts == []


def test_the_settings_add_to_it_or_turn_it_off_without_a_restart(start):
    server = start(redact=False)
    server.send(Story().user(KEY).finish())
    assert holding(server, KEY)
    wanted = {"fields": ["ssn"], "patterns": [r"ACME-\d+"]}
    server.service.apply(Settings(redact=wanted))
    server.send(Story().call("find", {"ssn": "078051120", "note": f"ACME-4711 {CARD}"}).finish())
    assert not any(holding(server, each) for each in ("078051120", "ACME-4711", CARD))


@pytest.mark.parametrize("given", [{"patterns": ["("]}, {"fields": "ssn"}, {"field": []}, "maybe"], ids=str)
def test_a_wrong_setting_is_refused(given):
    with pytest.raises(ValidationError, match="redact"):
        Settings(redact=given)


@pytest.mark.parametrize("value", ["false", "off", "0"])
def test_the_variable_that_turns_it_off_in_an_agent_does_so_in_a_server(monkeypatch, value):
    monkeypatch.setenv("LOOPWATCH_REDACT", value)
    assert load_settings(None).redaction is redaction_of(None) is None


def test_a_budget_by_a_masked_attribute_keeps_its_limits_and_its_orders(start):
    server = serve(start, spend_by="api_key", limits={KEY: 2}, stop=True)
    for key in (KEY, "sk-" + drawn(48)):
        spend(server, key, 3, attribute="api_key")
    assert [cost for *_, cost in told(server)] == [3]
    [order] = server.stores.orders.in_force(server.now)
    assert Seal.shared(None).subject_key(key_of("api_key", KEY)) in order.keys


def test_a_credential_in_facts_that_an_agent_sent_is_masked():
    token = jwt()
    [span] = REDACTOR.spans([Span("a" * 32, "b" * 16, attributes=facts_attribute(ContentFacts(conversation=token)))])
    assert content_facts_of(Hasher(), span).conversation.startswith("[masked JWT ")


def test_the_recordings_hold_nothing_that_is_masked():
    spans = [span for case in EXPECTED for span in load(name_of(case))]
    assert spans and REDACTOR.spans(spans) == spans


def screenshots(seeds):
    story = Story()
    for seed in seeds:
        story.call("screenshot", {}, result={"type": "blob", "mime_type": "image/png", "content": picture(seed)})
    return story.finish()


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "alerts"), [([1, 2, 3, 4, 5], 0), ([1] * 5, 1)], ids=["new", "the same"])
def test_oversized_spans_lose_their_pictures_and_are_judged_by_them(seeds, alerts):
    story = screenshots(seeds)
    spans = REDACTOR.spans(story.spans)
    assert fired(spans) == fired(story) and len(fired(story)) == alerts
    assert report(spans).as_json()["traces"] == report(story).as_json()["traces"]
    assert max(length_of(span.attributes) for span in spans) <= OVERSIZED
    last_prompt = content_of(spans[-2]).input
    assert last_prompt[0].text == "Where is my order?"
    assert last_prompt[-1].results[0].value["content"] == "[attachment of 1,000,002 bytes left out]"


@pytest.mark.slow
@pytest.mark.parametrize("data", [picture(1, 13_000_000), "no spaces" * 2_000_000], ids=["a PDF", "a text"])
def test_the_server_keeps_the_call_and_the_cost_of_a_huge_span(start, data):
    server, story = start(), Story().user(data).answer()
    assert len(data) > MAX_TEXT_LENGTH
    trace = server.send(story).get(f"/api/traces/{story.trace_id}")
    assert (trace["llm_calls"], trace["cost_usd"]) == (1, 0.00018)
    assert len(server.http.get(f"/api/traces/{story.trace_id}/otlp").content) < OVERSIZED


def test_a_long_text_within_the_limit_stays_whole():
    story = Story().user("ACGT" * 1_000_000 + json.dumps("word " * 100_000)).answer()
    assert REDACTOR.spans(story.spans)[0] is story.spans[0]


def test_spans_that_the_server_rejects_are_logged_and_shown_as_a_blind_spot(start, caplog):
    server, document = start(), loop().otlp()
    document["resourceSpans"][0]["scopeSpans"][0]["spans"] += [{"traceId": "xyz"}] * 2
    for _ in range(2):  # as after a timeout
        server.http.post("/v1/traces", json=document)
    server.http.post("/v1/traces", content=b"{", headers={"content-type": "application/json"})
    [spot] = server.wait(1).get("/api/blind-spots")["blind_spots"]
    assert (spot["service"], spot["kind"]) == ("shop", "spans_dropped") and "2 spans" in spot["problem"]
    assert caplog.text.count("were rejected: 'traceId") == caplog.text.count("refused: 'not JSON") == 1
    assert "loopwatch_refused_requests_total 1.0" in server.page("/metrics")
