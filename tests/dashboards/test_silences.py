"""Adding silences, and where they are shown."""

import pytest

from loopwatch_dashboards.actions.silences import silence_problem
from tests.alerts.test_stopping import looping
from tests.dashboards.test_problems import stored
from tests.support.story import Story, loop


def test_a_silence_of_one_problem_leaves_its_siblings_alone(start):
    server = start()
    own = stored(server, "own", service="*")
    others = [{"service": "shop"}, {"tool": "search"}, {"cause": "repeated_error"}, {"environment": "dev"}]
    siblings = [stored(server, str(n), **{"service": "*"} | fields) for n, fields in enumerate(others)]
    server.stores.alerts.write([own, stored(server, "worse", service="*", severity="critical"), *siblings])
    silence_problem(server.http.app.state.site, own.problem_id, "1h", "Known", "ann")
    assert {alert["id"] for alert in server.alerts if alert["silenced_by"]} == {"own", "worse"}


def add(server, force=False, **matchers):
    body = {"matchers": matchers, "duration": "7d", "reason": "Moving <house>"}
    return server.http.post("/api/silences", json=body | ({"force": True} if force else {}))


def test_a_slip_is_refused_with_what_was_meant_and_a_new_name_is_taken_with_a_warning(start):
    server = start().send(
        Story("billing", deployment_environment="prod").call("get_invoice").finish(), loop(service="shop-1")
    )
    slips = [
        *(("service", typed, "billing") for typed in ("Billing", "biling", "billign", "Bill*")),
        ("tool", "getinvoice", "get_invoice"),
        ("environment", "PROD", "prod"),
        ("cause", "no_progres", "no_progress"),
        ("severity", "warn", "warning"),
    ]
    for label, typed, meant in slips:
        assert f"Did you mean '{meant}'?" in add(server, **{label: typed}).json()["detail"]
    assert server.get("/api/silences")["silences"] == []
    assert add(server, service="bill*", tool="get_invoice", environment="prod").json()["warning"] is None
    for name in "shop-2", "billing-eu", "search":
        assert name in add(server, service=name).json()["warning"]
    assert add(server, force=True, service="biling").status_code == 201

    form = {"service": "Billing", "duration": "1h", "reason": "Typed"}
    refusal = server.http.post("/silences", data=form).text
    assert "Did you mean" in refusal and 'name="force"' in refusal and 'value="Typed"' in refusal
    assert server.http.post("/silences", data=form | {"force": "1"}).status_code == 303
    assert "Billing&#39; was known" in server.page("/status")


@pytest.mark.slow
def test_the_overview_tells_of_silences_and_activity_says_what_each_was_for(start):
    server = start().send(story := looping(), loop(service="other"))
    add(server, service="other")
    assert "service: other" in server.page("/") and "Silenced" not in server.page("/?service=shop")
    everything = add(server, service="*").json()
    assert "Everything is silenced" in server.page("/?service=shop")
    server.http.delete(f"/api/silences/{everything['id']}")
    assert "Everything is silenced" not in server.page("/")

    [alert] = server.get("/api/alerts", service="shop")["alerts"]
    server.http.post(f"/api/alerts/{alert['id']}/stop")
    page = server.page("/activity")
    assert "service: other" in page and "Moving &lt;house&gt;" in page and f"/traces/{story.trace_id}" in page
    server.http.post("/api/erase", json={"kind": "trace", "name": story.trace_id})
    assert story.trace_id not in server.page("/activity")
