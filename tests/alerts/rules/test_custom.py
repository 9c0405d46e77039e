import pytest

from tests.support.story import Story, fired, loop

FAILING_TOOLS = """
    WITH recent AS (SELECT * FROM tool_calls WHERE failed)  -- a comment; with a semicolon
    SELECT service, tool, count() AS failures FROM recent GROUP BY service, tool HAVING failures >= 2;
"""


def two_failures(**options):
    return Story(**options).call("get", error="down").call("get", {"n": 2}, error="down").finish()


@pytest.mark.parametrize(
    ("measure", "value"),
    [
        ("llm_calls", 3),
        ("tool_calls", 2),
        ("errors", 2),
        ("tokens", 3150),
        ("cost_usd", 0.00054),
        ("duration_seconds", 2.5),
    ],
)
def test_a_threshold_on_a_trace(measure, value):
    def rules(above):
        return [
            rule
            for rule, _, _ in fired(two_failures(), custom_rules=[{"name": "mine", "trace": measure, "above": above}])
        ]

    assert (rules(value * 0.99), rules(value)) == (["mine"], [])


def test_a_rule_is_filtered_by_service_and_environment(start):
    server = start(
        custom_rules=[{"name": "mine", "trace": "errors", "above": 1, "service": "sh*", "environment": "prod"}]
    )
    wanted = two_failures(deployment_environment="prod")
    server.send(wanted, two_failures(), two_failures(service="other", deployment_environment="prod"))
    assert [alert["trace_id"] for alert in server.hook.alerts] == [wanted.trace_id]


@pytest.mark.parametrize(
    ("by", "subject"), [("service", "shop"), ("model", "gpt-4o"), ("user", "u-1"), ("conversation", "chat")]
)
def test_spend_in_a_window_opens_one_alert_and_ends(start, by, subject):
    def run(service="shop"):
        return Story(service, conversation="chat", user="u-1", model="gpt-4o", tokens=200_000, at=server.now).finish()

    server = start(custom_rules=[{"name": "spend", "spend_by": by, "above": 1.2, "service": "shop"}])
    assert server.send(run()).wait(4000).send(run(), run("other")).wait(600).send(run()).wait(10).alerts == []
    [alert] = server.send(run()).wait(10).send(run()).wait(10).hook.alerts
    assert (alert["subject"], alert["service"], alert["cost_usd"]) == (subject, "shop", pytest.approx(1.5015))
    assert [alert["state"] for alert in server.wait(3700).alerts] == ["ended"]


def test_sql_keeps_one_alert_while_its_numbers_change(start):
    server = start(custom_rules=[{"name": "failing", "sql": FAILING_TOOLS, "advice": "Call the owner."}])
    server.send(two_failures()).send(two_failures()).wait(60)
    [alert] = server.alerts
    assert (alert["summary"], alert["tool"], alert["advice"]) == ("tool = get, failures = 4", "get", "Call the owner.")
    assert len(server.hook.alerts) == 1


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("SELECT nothing FROM traces", "nothing"),
        ("DROP TABLE span_facts", "Syntax error"),
        ("SELECT 1); DROP TABLE span_facts; SELECT (1", "give one SELECT"),
        ("SELECT * FROM span_content", "only the views"),
        ("SELECT * FROM system.settings", "only the views"),
        ("SELECT 1 WHERE 'a' IN span_content", "only the views"),
        ("SELECT * FROM file('engine.xml', 'RawBLOB')", "no table function"),
        ("SELECT file('engine.xml')", "no table function"),
        ("SELECT 1 SETTINGS max_memory_usage = 0", "SETTINGS"),
        ("SELECT 1) INTO OUTFILE 'stolen.csv' /*", "Syntax error"),
        ("SELECT length(groupArray(repeat('x', 100000 + arrayJoin(range(9000)) % 2)))", "emory limit"),
        (
            "SELECT sum(cityHash64(a, b)) FROM "
            "(SELECT arrayJoin(range(999999)) a) x, (SELECT arrayJoin(range(999999)) b) y",
            "Timeout",
        ),
    ],
)
def test_a_broken_rule_is_reported_and_stops_no_other(start, sql, cause):
    server = start(custom_rules=[{"name": "broken", "sql": sql}, {"name": "failing", "sql": FAILING_TOOLS}])
    server.send(two_failures(), loop())
    errors = {rule["name"]: rule["error"] for rule in server.get("/api/status")["rules"] if rule["error"]}
    assert errors.keys() == {"broken"} and cause in errors["broken"]
    assert sorted(alert["rule"] for alert in server.hook.alerts) == ["failing", "tool_loop"]


def test_a_backtest_shows_the_difference_and_sends_nothing(start):
    server = start().send(loop(3), loop(5), two_failures())
    settings = {
        "rules": {"tool_loop": {"repeats": 4}},
        "custom_rules": [
            {"name": "errors", "trace": "errors", "above": 1},
            {"name": "spend", "spend_by": "service", "above": 0.002},
            {"name": "failing", "sql": FAILING_TOOLS},
        ],
    }
    result = server.wait(7200).http.post("/api/backtest", json={"since": "7d", "settings": settings}).json()
    assert [alert["rule"] for alert in result["added"]] == ["errors", "spend"]
    assert ([alert["count"] for alert in result["removed"]], result["unchanged"]) == ([3], {"tool_loop": 1})
    assert "it returns 1 row" in result["notes"][0]
    assert len(server.wait(10).alerts) == len(server.hook.alerts) == 2
