"""A channel refuses a message: for its size, for one alert in it, or for a while."""

import io

import pytest

from loopwatch.config.settings import Settings
from loopwatch_collector.store.upkeep import DAY
from tests.support.receivers import Receiver
from tests.support.story import Story, loop


def refuse(receiver, status, when):
    """Has the receiver answer `status` to the bodies that `when` picks."""

    class Picky(receiver._server.RequestHandlerClass):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.rfile, receiver.status = io.BytesIO(body), status if when(body) else 200
            super().do_POST()

    receiver._server.RequestHandlerClass = Picky


def services(receiver):
    return sorted(alert["service"] for alert in receiver.alerts)


def test_a_batch_that_is_too_large_is_split_until_it_fits(start):
    server = start(slack_webhook_url=None)
    refuse(server.hook, 413, lambda body: len(body) > 20_000)
    server.send(*(loop() for _ in range(120)))
    assert len({alert["id"] for alert in server.hook.alerts}) == len(server.hook.alerts) == 120
    assert len({request.headers["webhook-id"] for request in server.hook.requests}) == len(server.hook.requests)
    [channel] = server.get("/api/channels")["channels"]
    assert channel.items() >= {"is_failing": False, "failed": 0, "pending": 0}.items()


@pytest.mark.parametrize("status", [400, 403, 422, 500])
def test_one_bad_alert_costs_no_other_in_its_batch(start, status):
    server = start(slack_webhook_url=None)
    refuse(server.hook, status, lambda body: b"poison" in body)
    server.post(loop(), loop(service="poison"), loop(), loop())
    server.judge()
    for _ in range(12):
        server.alerting.senders["webhook"].run()
        server.now += 16
    assert services(server.hook) == ["shop"] * 3


def test_a_digest_that_people_cannot_be_sent_is_split_too(start):
    server = start(webhook_url=None).send(loop()).send(loop(), loop(7), loop(), loop())
    refuse(server.slack, 400, lambda body: b"7 times" in body)
    server.wait(300).wait(5, every=1)
    [channel] = server.get("/api/channels")["channels"]
    assert (channel["sent"], channel["failed"]) == (4, 1)


@pytest.mark.parametrize(("name", "status"), [("hook", 404), ("hook", 503), ("slack", 500)])
def test_an_outage_splits_nothing(start, name, status):
    server = start().send(loop())
    receiver = getattr(server, name)
    receiver.status = status
    server.send(loop(), loop(), loop()).wait(2400, every=300)
    receiver.status = 200
    assert len(server.wait(3600).wait(1).slack.messages) == len(server.hook.messages) == 2


def test_a_refused_message_is_tried_again_every_hour(start):
    server = start()
    server.hook.status = server.slack.status = 404
    server.send(loop()).wait(3500).wait(200).restart()
    assert len(server.hook.requests) == len(server.slack.requests) == 2
    server.hook.status = server.slack.status = 200
    assert server.wait(3700).titles == ["Tool loop in shop"]
    assert services(server.hook) == ["shop"]


@pytest.mark.slow
def test_a_delivery_is_retried_for_as_long_as_its_alert_is_kept(start):
    server = start()
    server.hook.status = server.slack.status = 503
    server.send(loop()).wait(20 * DAY, every=10 * DAY).alerting.expire()
    server.hook.status = 200
    assert services(server.wait(300).hook) == ["shop"]
    server.wait(11 * DAY).alerting.expire()
    assert server.stores.deliveries.counts() == {("webhook", "sent"): 1}


def test_an_alert_whose_content_is_refused_goes_without_it(start):
    with Receiver() as filtered:
        refuse(filtered, 403, lambda body: b"DROP TABLE" in body)
        server = start(channels={"filtered": {"type": "webhook", "url": filtered.url, "include_content": True}})
        server.send(Story().call(arguments={"q": "DROP TABLE"}, times=3))
    assert services(filtered) == ["shop"]


def refused_one_by_one(start, status, count):
    server = start(webhook_url=None)
    server.slack.status = status
    for _ in range(count):
        server.send(loop()).wait(2)
    assert server.get("/api/channels")["channels"][0]["failed"] == count
    return server


@pytest.mark.parametrize("status", [403, 404])
def test_retry_now_sends_a_message_and_a_digest_however_many_were_refused(start, status):
    server = refused_one_by_one(start, status, 24)
    server.slack.status = 200
    assert server.http.post("/api/channels/slack/retry").json() == {"retried": 24}
    assert server.wait(4, every=1).wait(301).titles == ["Tool loop in shop", "Tool loop in shop: 23 more"]


@pytest.mark.parametrize("sign", ["another alert", "a test", "none"])
def test_what_was_refused_is_sent_when_the_channel_works_again(start, sign):
    server = refused_one_by_one(start, 403, 3)
    server.slack.status = 200
    if sign == "another alert":
        server.send(loop(service="desk"))
    elif sign == "a test":
        server.http.post("/api/channels/slack/test").raise_for_status()
    else:
        server.wait(360)
    titles = [title for title in server.wait(4, every=1).titles if "shop" in title]
    assert titles == ["Tool loop in shop", "Tool loop in shop: 2 more"]


@pytest.mark.parametrize("by", ["a reload", "a restart"])
def test_what_was_refused_is_sent_to_a_new_address(start, receiver, by):
    server = refused_one_by_one(start, 404, 3)
    settings = {"slack_webhook_url": receiver.url}
    if by == "a reload":
        server.service.apply(Settings.model_validate(settings))
    else:
        server.restart(webhook_url=None, **settings)
    server.wait(4, every=1)
    assert len(receiver.messages) == 2


def test_an_alert_that_a_working_channel_refuses_is_not_tried_after_every_other(start):
    server = start(slack_webhook_url=None)
    refuse(server.hook, 400, lambda body: b"poison" in body)
    server.send(loop(service="poison"))
    for _ in range(5):
        server.wait(3).send(loop()).wait(400)
    assert [request.status for request in server.hook.requests].count(400) == 2
