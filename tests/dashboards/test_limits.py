"""The limits in force, on the Status page, in the API, for assistants and in `/metrics`."""

from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families
from pytest import approx

from loopwatch_alerts.metrics import MAX_SERVICES
from loopwatch_alerts.model.normals import Limit, Normal, ServiceNormals
from loopwatch_collector.model.cost_profile import CostProfile, Spread
from tests.dashboards.test_cost_views import words
from tests.dashboards.test_mcp import call, text_of
from tests.support.priced_runs import PricedStory, priced_runs
from tests.support.servers import Server, eventually
from tests.support.story import loop

USERS = {"vera": {"role": "viewer", "token": "reads"}, "rex": {"role": "responder", "token": "acts"}}


def dollar_limits(server, service):
    [place] = server.get("/api/limits", service=service)["limits"]
    return {limit["agent"]: limit for limit in place["limits"] if limit["unit"] == "usd"}


def samples(server, name):
    families = text_string_to_metric_families(server.page("/metrics"))
    found = (sample for family in families for sample in family.samples if sample.name == f"loopwatch_{name}")
    return {sample.labels["service"]: sample.value for sample in found}


def normal(usd, **more):
    usual = CostProfile(service="", environment="", first=1, last=2, usd=Spread(50, 0.1, 0.2, 0.3))
    return Normal(usual, {"usd": Limit(usd, True, **more), "calls": Limit(30, True)})


def test_a_limit_is_the_default_then_learned_and_a_responder_has_it_learned_anew(start):
    server = start(users=USERS)
    server.http.headers["Authorization"] = "Bearer acts"
    server.send(*priced_runs(5, 1), loop(service="stuck")).wait(60)
    limit = dollar_limits(server, "shop")[None]
    assert (limit["value"], limit["source"], limit["usual"]["runs"]) == (1, "default", 5)
    assert (dollar_limits(server, "stuck")[None]["source"], samples(server, "learned_limit_usd")) == ("default", {})

    server.send(*(runs := priced_runs(15, 1))).wait(60)
    limit, usd = dollar_limits(server, "shop")[None], server.get(f"/api/traces/{runs[0].trace_id}")["cost_usd"]
    assert (limit["value"], limit["source"], limit["usual"]["runs"]) == (0.25, "learned", 20)
    assert limit["usual"]["typical"] == limit["usual"]["p95"] == samples(server, "typical_run_usd")["shop"] == usd
    assert [samples(server, f"learned_limit_{unit}") for unit in ("usd", "calls")] == [{"shop": 0.25}, {"shop": 30}]
    assert server.get("/api/status")["limits"] == server.get("/api/limits")["limits"]
    assert "$0.25 learned From 20 runs" in (page := words(server.page("/status"))) and "Learn anew" in page
    [told] = call(server, "list_limits", service="shop")["services"]
    assert (text_of(told["service"]), told["limits"][0]["source"]) == ("shop", "learned")

    path, viewer = "/api/limits/learn-anew", {"Authorization": "Bearer reads"}
    assert server.http.post(path, json={"service": "shop"}, headers=viewer).status_code == 403
    assert server.http.post(path, json={"service": "shop", "environment": "none"}).status_code == 404
    assert server.http.post(path, json={"service": "shop"}).status_code == 200
    form = server.http.post("/limits/learn-anew", data={"service": "stuck", "back": "//elsewhere.test"})
    assert (form.status_code, form.headers["location"]) == (303, "/")
    assert {(each["by"], each["service"]) for each in server.get("/api/activity")["actions"]} == {
        ("rex", "shop"),
        ("rex", "stuck"),
    }
    limit = dollar_limits(server.wait(60), "shop")[None]
    assert (limit["value"], limit["source"], limit["usual"]) == (1, "default", None)
    assert "began to learn anew" in server.page("/status")


def test_each_limit_follows_its_services_settings_and_agents(start):
    rules = {"fixed": {"usd": 3}, "off": False, "stops": {"stop": True}, "auto": {"usd": "auto", "stop": True}}
    server = start(services={name: {"rules": {"cost_per_trace": given}} for name, given in rules.items()})
    stored = [ServiceNormals(name, "", {"": normal(2)}) for name in rules]
    outgrown = normal(4, is_held_back=True, told_once_below=9)
    stored.append(ServiceNormals("team", "", {"": normal(2), "greeter": normal(0.5), "coder": outgrown}))
    server.stores.normals.put(stored, server.now)
    shown = {name: dollar_limits(server, name)[None] for name in rules}
    assert {name: (each["value"], each["source"], each["stops_at"]) for name, each in shown.items()} == {
        "fixed": (3, "fixed", None),
        "off": (None, "off", None),
        "stops": (1, "fixed", 1),
        "auto": (2, "learned", 2),
    }
    team = dollar_limits(server, "team")
    assert {agent: limit["value"] for agent, limit in team.items()} == {"coder": 4, "greeter": 0.5, None: 4}
    assert (team["coder"]["is_held_back"], team["coder"]["told_once_below"]) == (True, 9)
    assert server.get("/api/limits")["limits"][0]["service"] == "team"
    page = words(server.page("/status"))
    assert "held back" in page and "between this and $9.00, one a week" in page and "write usd: auto" in page


def test_many_services_are_paged_and_their_metrics_capped(start):
    server = start()
    server.stores.normals.put([ServiceNormals(f"s{n:03}", "", {"": normal(2)}) for n in range(130)], server.now)
    server.restart()
    status, last = server.get("/api/status"), server.get("/api/limits", page=3)
    assert (len(status["limits"]), status["limit_count"], len(last["limits"])) == (20, 130, 30)
    assert "All 130 services" in server.page("/status") and "page=3" in server.page("/limits?page=2")
    assert len(samples(server, "learned_limit_usd")) == MAX_SERVICES


def test_cached_tokens_are_counted_once_and_only_where_they_are_reported(start):
    story = PricedStory().work(1).finish()
    server = start().send(story, *priced_runs(1, service="silent", cache="unreported")).send(story)
    assert samples(server, "cached_input_tokens_total") == {"shop": approx(2400 + 2500)}
    assert samples(server, "cache_reported_input_tokens_total") == {"shop": approx(2500 + 2760)}


def test_on_a_phone_the_limits_fit_and_the_button_has_them_learned_anew(browser, tmp_path):
    with Server(tmp_path) as server:
        server.send(loop())
        eventually(server.alerts)
        page = browser.new_page(viewport={"width": 360, "height": 700})
        page.goto(f"{server.url}/status")
        page.get_by_role("button", name="Learn anew").click()
        expect(page.locator("#limits")).to_contain_text("began to learn anew")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
