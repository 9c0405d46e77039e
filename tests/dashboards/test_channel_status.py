"""What the pages say of channels."""

from tests.support.story import loop


def test_the_badge_follows_a_test_and_a_reload_sends_none(start):
    server = start(webhook_url=None).send(loop())
    for status, badge, outcome in ((404, "failing", "HTTP 404"), (200, "working", "delivered")):
        server.slack.status = status
        address = server.http.post("/channels/slack/test").headers["location"]
        page = server.page(address)
        assert f">{badge}<" in page and f"Test of slack: {outcome}." in page
    assert len(server.slack.requests) == 3
    server.slack.status = 500
    assert "Test of" not in server.send(loop(service="other")).page(address)


def test_a_pause_is_shown_and_a_person_can_end_it(start):
    server = start(webhook_url=None)
    server.slack.replies = [(429, {"Retry-After": "900"}, b"")]
    assert "asked Loopwatch to wait" in server.send(loop()).page("/status")
    server.http.post("/channels/slack/retry")
    assert server.wait(2).titles == ["Tool loop in shop"]
    assert "asked Loopwatch to wait" not in server.page("/status")


def test_an_outage_shows_on_the_overview_and_all_that_is_owed_can_be_listed(start):
    server = start()
    server.slack.status = 503
    assert "Alerts are not reaching slack" in server.send(*(loop(service="billing") for _ in range(15))).page("/")
    server.hook.status = 503
    assert "every channel is failing" in server.send(loop(service="billing")).page("/")
    assert '/channels/slack/undelivered">6 more' in server.page("/status")
    assert server.page("/channels/slack/undelivered").count("<strong>billing</strong>") == 16
