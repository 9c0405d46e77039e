"""Adding silences, and where they are shown."""

from loopwatch_dashboards.actions.silences import silence_problem
from tests.dashboards.test_problems import stored


def test_a_silence_of_one_problem_leaves_its_siblings_alone(start):
    server = start()
    own = stored(server, "own", service="*")
    others = [{"service": "shop"}, {"tool": "search"}, {"cause": "repeated_error"}, {"environment": "dev"}]
    siblings = [stored(server, str(n), **{"service": "*"} | fields) for n, fields in enumerate(others)]
    server.stores.alerts.write([own, stored(server, "worse", service="*", severity="critical"), *siblings])
    silence_problem(server.http.app.state.site, own.problem_id, "1h", "Known", "ann")
    assert {alert["id"] for alert in server.alerts if alert["silenced_by"]} == {"own", "worse"}
