"""A channel refuses a message: for its size, for one alert in it, or for a while."""

import io

import pytest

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
