import json
import random
from datetime import datetime

import pytest
from msgspec.structs import replace
from pydantic import ValidationError

from loopwatch.config.settings import Settings
from loopwatch_alerts.engine.periodic import spending
from loopwatch_alerts.model.periods import Period
from loopwatch_collector.extract.dialects.common import CONTENT_OFF, GUARDED_RUN
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.model.orders import key_of
from tests.collector.test_erasure import holding
from tests.support.story import Story, new_id

DAY = 86_400
BUDGET = {"name": "tenants", "spend_by": "tenant.id", "above": 10, "limits": {"acme": 2}, "window": "month"}
MODEL = {"prices": {"dollar": {"input": 1, "output": 0}}}


def request(server, tenant, usd, model="dollar", attribute="tenant.id", **options):
    """One model call, and last its root, which alone names the tenant."""
    story = Story(model=model, tokens=round(usd * 1e6), at=server.now, **options).finish()
    if tenant is not None:
        story.spans[-1].attributes[attribute] = tenant
    return story


def spend(server, tenant, usd, **options):
    return server.send(request(server, tenant, usd, **options)).wait(5)


def told(server):
    return [(alert["subject"], alert["cause"], alert["cost_usd"]) for alert in server.hook.alerts]


def used(server):
    [budget] = server.get("/api/budgets")["budgets"]
    return {use["subject"]: use["spend_usd"] for use in (*budget["subjects"], budget["no_subject"]) if use}


def refused(server):
    """By their plain keys, which follow the sealed ones."""
    return [key for order in server.stores.orders.in_force(server.now) for key in order.keys[1:]]


def serve(start, **rule):
    return start(custom_rules=[BUDGET | rule], rules={"cost_per_trace": False}, **MODEL)


def test_with_content_off_nothing_stored_or_served_confirms_a_guess_at_a_subject(start):
    server = serve(start, stop=True)
    for tenant in ("acme", "hooli"):
        story = request(server, tenant, 11)
        for span in story.spans:
            span.attributes[CONTENT_OFF] = True
        server.send(story).wait(5)
    plain = [key_of("tenant.id", tenant) for tenant in ("acme", "hooli")]
    sealed = [Seal.shared(None).subject_key(key) for key in plain]
    assert {order.keys for order in server.stores.orders.in_force(server.now)} == {(key,) for key in sealed}
    assert holding(server, sealed[1]) and not holding(server, "hooli", *(key[:10] for key in plain))
    assert used(server) == {"acme": 11, f"#{sealed[1][:10]}": 11}
    assert used(spend(server, "hooli", 1)) == {"acme": 11, "hooli": 12}


def test_the_page_of_a_budgets_alert_says_whether_runs_are_being_refused(start):
    server = serve(start, stop=True)
    guarded = request(server, "acme", 3)
    guarded.spans[0].attributes[GUARDED_RUN] = "a"
    page = f"/alerts/{server.send(guarded).wait(5).alerts[0]['id']}"
    assert "new ones refused" in server.page(page)
    server.restart(custom_rules=[BUDGET], rules={"cost_per_trace": False}, **MODEL)
    assert "new ones refused" not in server.wait(5).page(page)


def test_a_warning_then_an_alert_and_an_order_until_the_month_ends(start):
    server = serve(start, stop=True)
    spend(spend(server, "globex", 3), "acme", 1.5)
    assert told(server) == []
    spend(spend(server, "acme", 0.1), "acme", 0.1)
    assert (told(server), refused(server)) == ([("acme", "near_limit", 1.6)], [])
    spend(spend(server.wait(20 * DAY), "acme", 0.4), "acme", 0.1)
    assert told(server)[1:] == [("acme", None, 2.1)]
    assert refused(server) == [key_of("tenant.id", "acme")]
    assert "near_limit" in server.page(f"/alerts/{server.hook.alerts[0]['id']}")
    server.restart(custom_rules=[BUDGET | {"stop": True}], rules={"cost_per_trace": False}, **MODEL)
    server.wait(10 * DAY).alerting.expire()
    assert (len(told(server)), len(refused(server)), used(server)) == (2, 1, {"acme": 2.2, "globex": 3})
    assert (refused(server.wait(DAY)), {alert["state"] for alert in server.alerts}) == ([], {"ended"})
    assert told(spend(server, "acme", 1.7))[2:] == [("acme", "near_limit", 1.7)]


@pytest.mark.parametrize("rules", [[BUDGET | {"stop": True, "limits": {"acme": 9}}], [BUDGET], []])
def test_new_settings_withdraw_an_order(start, rules):
    server = spend(serve(start, stop=True), "acme", 3)
    assert len(refused(server)) == 1
    server.restart(custom_rules=rules, **MODEL)
    assert refused(server.wait(1)) == []


def test_spend_that_hovers_about_the_limit_is_told_once(start):
    server = serve(start, stop=True, window="1h")
    spend(spend(server, "acme", 0.3).wait(1800), "acme", 1.8)
    assert (len(refused(server)), len(refused(server.wait(1900)))) == (1, 0)
    assert (len(refused(spend(server, "acme", 0.3))), told(server)) == (1, [("acme", None, 2.1)])


def test_each_call_counts_for_its_nearest_subject(start):
    server = serve(start)
    story = Story(model="dollar", tokens=10**6, at=server.now, tenant_id="plant").answer().answer().answer().end()
    _, nested, own, root = story.spans
    inner = replace(root, span_id=new_id(16), parent_id=root.span_id, attributes={"tenant.id": 7.0})
    story.spans[1] = replace(nested, parent_id=inner.span_id)
    own.attributes["tenant.id"], root.attributes["tenant.id"] = 7, "acme"
    story.spans.append(inner)
    server.send(story, request(server, None, 0.5, tenant_id="plant"), request(server, None, 0.25))
    server.send(request(server, "<b>new", 1, model="unheard-of"))
    assert used(server) == {"acme": 1, "7": 2, "plant": 0.5, "<b>new": None, "": 0.25}
    page = server.page("/cost")
    assert "&lt;b&gt;new" in page and "No tenant.id known" in page


@pytest.mark.parametrize(("by", "attribute"), [("tenant.id", "tenant.id"), ("user", "enduser.id")])
def test_what_the_agent_tells_of_an_open_root_counts_at_once(start, by, attribute):
    server = serve(start, spend_by=by)
    story = Story(model="dollar", tokens=1_500_000, at=server.now).answer().answer()
    story.spans[1].attributes["loopwatch.inherited"] = json.dumps({story.root: {attribute: "acme"}})
    assert told(server.send(story)) == [("acme", None, 3)]


def test_a_late_root_moves_spend_in_the_period_of_its_calls(start):
    server = serve(start, window="day")
    story = Story(model="dollar", tokens=10**6, at=server.now).answer()
    assert used(server.send(story).wait(DAY).send(story.answer())) == {"acme": 0, "": 1}
    story.end().spans[-1].attributes["tenant.id"] = "acme"
    assert used(server.send(story)) == {"acme": 1}


def test_a_long_job_keeps_the_subject_of_the_request_that_started_it(start):
    server = serve(start, limits={})
    story = Story(model="dollar", tokens=1000, at=server.now, history=2).span("request", {"tenant.id": "acme"})
    story.root = story.spans[0].span_id
    for _ in range(320):
        story.answer()
    server.send(story)
    story.spans.clear()
    assert used(server.send(story.answer())) == {"acme": 0.321}


def test_a_check_reads_only_what_changed_and_equals_a_whole_reading(start, monkeypatch):
    server, chance, reads, real = serve(start, window="5h"), random.Random(3), [], spending.spend_rows
    query = server.alerting.setup.settings.custom_rules[0].budget.query
    kept = spending.Spending(server.stores, query)
    for _ in range(8):
        server.post(request(server, chance.choice(["a", "b", None]), chance.randint(1, 9) / 10))
        server.judge(chance.randint(1, 7000))
        assert set(kept.at(server.now)) == set(spending.Spending(server.stores, query).at(server.now))
    monkeypatch.setattr(spending, "spend_rows", lambda *given: reads.append(given[-1]) or real(*given))
    kept.at(server.now)
    server.post(request(server, "a", 1))
    server.judge(0.001)
    kept.at(server.now)
    assert reads == [{server.now // 3600}]


def test_with_no_content_stored_only_the_subject_is_kept(start):
    server = start(custom_rules=[BUDGET], store_content=False, rules={"cost_per_trace": False}, **MODEL)
    story = request(server, "globex", 11)
    story.spans[0].attributes["loopwatch.inherited"] = json.dumps({story.root: {"card": "4111-secret"}})
    assert told(server.send(story)) == [("globex", None, 11)]
    assert "secret" not in str(server.stores.spans.content_of([story.trace_id]))


def test_a_backtest_reads_an_attribute_that_no_rule_named_before(start):
    server = start(rules={"cost_per_trace": False}, **MODEL)
    spend(spend(spend(server, "acme", 1.7).wait(3600), "acme", 1), None, 1)
    settings = {"custom_rules": [BUDGET | {"stop": True}], "rules": {"cost_per_trace": False}} | MODEL
    result = server.wait(600).http.post("/api/backtest", json={"since": "1d", "settings": settings}).json()
    assert [(each["cause"], each["cost_usd"]) for each in result["added"]] == [("near_limit", 1.7), (None, 2.7)]
    assert [each["cost_usd"] for each in result["would_stop"]] == [2.7]
    assert result["notes"] == ["tenants: no tenant.id is known for 1 model call."]


@pytest.mark.parametrize(
    ("length", "first", "last"),
    [
        ("day", "2026-10-25T00:00+02:00", "2026-10-26T00:00+01:00"),
        ("month", "2026-10-01T00:00+02:00", "2026-11-01T00:00+01:00"),
    ],
)
def test_a_calendar_period_follows_its_time_zone(length, first, last):
    period, bounds = Period(length, "Europe/Berlin"), [datetime.fromisoformat(at).timestamp() for at in (first, last)]
    for now in (bounds[0], bounds[1] - 1):
        assert [period.start(now), period.end(now)] == bounds


def test_facts_are_kept_for_as_long_as_a_budget_needs():
    rules = [BUDGET | {"timezone": "Asia/Tokyo"}]
    assert Settings(custom_rules=rules).kept.facts_days == 31
    with pytest.raises(ValidationError, match="needs 31"):
        Settings(custom_rules=rules, retention={"facts_days": 30})


@pytest.mark.parametrize(
    "wrong",
    [
        {"timezone": "Mars/Olympus"},
        {"window": "1h", "timezone": "Asia/Tokyo"},
        {"window": "year"},
        {"spend_by": "model", "stop": True},
        {"limits": {"acme": -1}},
        {"limits": {}, "above": None},
    ],
)
def test_a_budget_that_cannot_work_is_refused(wrong):
    with pytest.raises(ValidationError):
        Settings(custom_rules=[BUDGET | wrong])
