"""What the cost page says of budgets."""

import re
from html import unescape

import pytest

from loopwatch.config.settings import Settings
from loopwatch_alerts.model.amounts import dollars_beside
from loopwatch_collector.extract.dialects.common import CONTENT_OFF
from loopwatch_collector.runs.summary import timestamp
from loopwatch_dashboards.pages import budgets, cost
from loopwatch_dashboards.web.formats import percent_beside, utc
from tests.alerts.rules.test_budgets import DAY, MODEL, request
from tests.dashboards.test_ranges import text_of

BUDGET = {"name": "tenants", "spend_by": "tenant.id", "above": 1, "window": "day"}
SETTINGS = MODEL | {"rules": {"cost_per_trace": False}, "slack_webhook_url": None, "webhook_url": None}


def runs_behind(server, page):
    """The trace ids that each subject's link leads to."""
    links = re.findall(r'<a href="(/traces[^"]*budget=[^"]*)">([^<]*)', page)
    return {
        unescape(name): [run["trace_id"] for run in server.get("/api" + unescape(link))["traces"]]
        for link, name in links
    }


def test_a_budget_is_shown_as_at_the_ranges_end_and_says_what_it_covers(start):
    server = start(custom_rules=[BUDGET, BUDGET | {"name": "own", "service": "other"}], **SETTINGS)
    server.send(early := request(server, "acme", 0.3)).wait(5)
    cut = timestamp(server.now)
    server.wait(5).send(request(server, "acme", 0.2)).wait(DAY)
    server.send(request(server, "acme", 0.4), request(server, "acme", 0.5, service="other")).wait(5)

    def spent(**query):
        found = server.get("/api/budgets", **query)["budgets"]
        return {each["name"]: ([use["spend_usd"] for use in each["subjects"]], each["until"]) for each in found}

    assert spent() == {"tenants": ([0.9], None), "own": ([0.5], None)}
    assert spent(to=cut, service="shop") == {"tenants": ([0.3], cut)}
    past = server.page(f"/cost?to={cut}&service=shop")
    assert f"from 2026-12-01 00:00:00 UTC to {utc(cut)}, against today's limits, in all services." in text_of(past)
    assert runs_behind(server, past) == {"acme": [early.trace_id]}
    assert "from 2026-12-02 00:00:00 UTC until now, in other." in text_of(server.page("/cost?service=other"))


def test_all_subjects_are_counted_and_can_be_reached_with_figures_that_agree(start, monkeypatch):
    server = start(custom_rules=[BUDGET], **SETTINGS)
    amounts = [1.004, *[2] * 19, 0.996, *[0.9] * 13, 0.796, *[0.1] * 7]
    server.send(*(request(server, f"t-{n}", usd) for n, usd in enumerate(amounts))).wait(5)
    shown = text_of(server.page("/cost"))
    assert "42 subjects 20 over 14 near their limit" in shown and all(f"t-{n} " in shown for n in range(42))
    for row in "t-0 over $1.004 $1.00 100.4%", "t-20 near limit $0.996 $1.00 99.6%", "t-34 $0.796 $1.00 79.6%":
        assert row in shown
    [budget] = server.get("/api/budgets", limit=1, offset=19)["budgets"]
    assert budget["subjects_by_state"] == {"within": 8, "near_limit": 14, "over": 20, "stopped": 0}
    assert [use["subject"] for use in budget["subjects"]] == ["t-0"]
    [alert] = [alert for alert in server.alerts if alert["subject"] == "t-0"]
    assert "spent $1.004 in a calendar day (UTC), above the limit of $1.00" in alert["summary"]

    monkeypatch.setattr(cost, "PAGE_SIZE", 5)
    monkeypatch.setattr(budgets, "SUBJECTS_A_PAGE", 30)
    [everyone] = re.findall(r'href="([^"]*)">All 42<', server.page("/cost"))
    first = server.page(everyone)
    second = server.page(unescape(re.findall(r'href="([^"]*)">Next', first)[0]))
    assert len(set(re.findall(r">(t-\d+)<", first + second))) == 42 and "Next" not in second
    assert server.http.get("/cost/budgets?name=gone").status_code == 404


@pytest.mark.parametrize(("by", "attribute"), [("tenant.id", "tenant.id"), ("user", "user.id")])
def test_each_subject_leads_to_its_own_runs(start, by, attribute):
    server = start(custom_rules=[BUDGET | {"spend_by": by, "service": "shop"}], **SETTINGS)
    stories = {name: request(server, name, 0.1, attribute=attribute) for name in ("a", "a & <b>'", "hidden")}
    for span in stories["hidden"].spans:
        span.attributes[CONTENT_OFF] = True
    server.send(*stories.values(), request(server, "a", 0.1, attribute=attribute, service="other")).wait(5)
    found = runs_behind(server, server.page("/cost"))
    assert {"hidden" if name.startswith("#") else name: runs for name, runs in found.items()} == {
        name: [story.trace_id] for name, story in stories.items()
    }
    assert "under the budget tenants" in server.page("/traces?budget=tenants&subject=a")


def test_a_new_budget_says_since_when_it_counts(start):
    server = start(**SETTINGS)
    server.send(request(server, "acme", 1.2)).wait(60)
    server.service.apply(Settings(custom_rules=[BUDGET], **SETTINGS))
    assert "Counted only since" in server.wait(5).page("/cost")
    first = server.now
    shown = text_of(server.send(request(server, "acme", 0.1)).wait(5).page("/cost"))
    assert f"Counted only since {utc(first)}" in shown and "No tenant.id known $1.20" in shown
    assert server.get("/api/budgets")["budgets"][0]["counted_since"] == timestamp(first)
    server.wait(DAY).send(request(server, None, 0.1)).wait(5)
    assert "Counted only since" not in server.page("/cost")


@pytest.mark.parametrize(
    ("amount", "limit", "shown"),
    [
        (0.5, 1, "$0.50 50%"),
        (0.8, 1, "$0.80 80%"),
        (0.79996, 1, "$0.79996 79.996%"),
        (1, 1, "$1.00 100%"),
        (1.0000004, 1, "$1.0000004 100.00004%"),
        (0.125, 0.125, "$0.125 100%"),
        (0.01001, 0.01, "$0.01001 100.1%"),
        (4999, 5000, "$4,999.00 99.98%"),
        (0, 1, "$0.00 0%"),
    ],
)
def test_rounding_never_reaches_or_crosses_a_limit(amount, limit, shown):
    assert f"{dollars_beside(amount, limit, 0.8)} {percent_beside(amount, limit, 0.8)}" == shown
