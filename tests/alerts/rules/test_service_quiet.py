from tests.support.story import NOON, Story, fired

QUIET = {"service_quiet": {"after": "10m"}}


def states(server):
    return [(alert["rule"], alert["service"], alert["state"]) for alert in server.alerts]


def test_it_is_off_by_default(start):
    assert states(start().send(Story().finish()).wait(3600)) == []


def test_it_opens_after_its_time_outlasts_a_restart_and_ends_with_the_next_span(start):
    server = start(rules=QUIET).send(Story().finish())
    assert states(server.wait(590)) == []
    assert states(server.wait(20)) == [("service_quiet", "shop", "open")]
    server.restart(rules=QUIET)
    assert states(server.wait(10)) == [("service_quiet", "shop", "open")]
    assert states(server.send(Story().finish()).wait(10)) == [("service_quiet", "shop", "ended")]


def test_check_and_a_backtest_leave_it_out(start):
    assert fired(Story("early").finish(), Story("late", at=NOON + 3600).finish(), rules=QUIET) == []
    server = start(rules=QUIET).send(Story().finish()).wait(700)
    result = server.http.post("/api/backtest", json={"since": "1d", "settings": {"rules": QUIET}}).json()
    assert (len(server.alerts), result["added"], result["removed"], result["unchanged"]) == (1, [], [], {})
