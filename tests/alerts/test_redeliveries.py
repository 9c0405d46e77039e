"""One job that is delivered twice makes two runs, and `check`, a server and a backtest must all see that."""

import random

import pytest

from loopwatch_alerts.engine.backtest import backtest
from loopwatch_alerts.engine.evaluation.live_run import MAX_SPANS_IN_TICK
from loopwatch_alerts.patterns.redeliveries import MAX_COMPARED_WRITES
from loopwatch_collector.extract.no_content import without_content
from loopwatch_collector.extract.span_facts import content_facts_of
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.store.database import chunks
from tests.alerts.test_live_runs import QUIET, assert_as_checked, work
from tests.support.story import NOON, Story, fired, report, spans_of

TWICE = [("duplicate_write", "redelivered", 2)]


def begun(after=0, text="Send invoice 17.", **options):
    story = Story(at=NOON + after, **options)
    story.prompt.clear()
    return story.user(text)


def job(after=0, tool="send_email", arguments=None, **options):
    return begun(after, **options).call(tool, arguments, "Sent.").finish()


def refund(after, **more):
    return job(after, "refund_order", {"order_id": "43", "amount": 25} | more)


def mail(after, body, status="Late.", **more):
    story = begun(after).call("get_status", {}, status)
    return story.call("send_email", {"to": "ada@example.com", "body": body} | more, "Sent.").finish()


APOLOGY, APOLOGY_AGAIN = "Your parcel is late, and we are sorry.", "We are sorry that your parcel is so late."
REDELIVERED = {
    "with a reason that is worded anew": lambda: [refund(0, reason="Damaged"), refund(7, reason="It came broken")],
    "with a note in another language": lambda: [
        refund(0, nota="Llegó roto el paquete"),
        refund(7, nota="Daños en envío"),
    ],
    "with a body that is worded anew": lambda: [mail(0, APOLOGY), mail(7, APOLOGY_AGAIN)],
    "with one subject": lambda: [mail(0, APOLOGY, subject="Delay"), mail(7, "It comes Friday.", subject="Delay")],
    "after a read that has changed": lambda: [mail(0, APOLOGY), mail(7, APOLOGY_AGAIN, "Late. Customer told.")],
    "nine minutes later": lambda: [job(), job(540)],
    "at once": lambda: [job(), job(0.1)],
    "to one user": lambda: [job(user="ada"), job(30, user="ada")],
    "one names no user": lambda: [job(user="ada"), job(30)],
    "under one thread id": lambda: [job(conversation="job-17"), job(30, conversation="job-17")],
    "under new thread ids": lambda: [job(conversation="a"), job(30, conversation="b")],
    "after a crash": lambda: [begun().ask("send_email", {"q": "order"}).execute(), job(60)],
    "with no tool spans or parent": lambda: [job(n, tool_spans=False, parent=False) for n in (0, 30)],
    "among other users": lambda: [job(9 * n, user=user) for n, user in enumerate("abca")],
    "with two writes": lambda: [begun(n).call("create_invoice").call("send_email").finish() for n in (0, 30)],
}
HEALTHY = {
    "another amount": lambda: [refund(0, reason="Damaged"), refund(7, reason="Damaged", amount=5)],
    "another message after other news": lambda: [mail(0, APOLOGY), mail(7, "It came back to our depot.", "Lost.")],
    "a report of what has changed": lambda: [mail(n, f"There are {n} open orders now.", f"{n} open") for n in (3, 8)],
    "other text and nothing else": lambda: [
        job(0, arguments={"text": APOLOGY}),
        job(7, arguments={"text": APOLOGY_AGAIN}),
    ],
    "eleven minutes later": lambda: [job(), job(660)],
    "eleven minutes later in one thread": lambda: [job(conversation="a"), job(660, conversation="a")],
    "two users": lambda: [job(user="ada"), job(5, user="bob")],
    "two inputs": lambda: [job(), job(5, text="Send invoice 18.")],
    "two services": lambda: [job(), job(5, service="other")],
    "two environments": lambda: [job(), job(5, deployment_environment="staging")],
    "other arguments": lambda: [job(), job(5, arguments={"q": "other"})],
    "no arguments": lambda: [job(n, arguments={}) for n in (0, 5)],
    "a state": lambda: [job(n, "update_status") for n in (0, 5)],
    "an idempotency key": lambda: [job(n, arguments={"idempotencyKey": "17"}) for n in (0, 5)],
    "the first was refused": lambda: [begun().call("send_email", error="HTTP 429").finish(), job(5)],
    "each cleans up": lambda: [begun(n).call("create_box").call("delete_box", {"id": n}).finish() for n in (0, 5)],
    "a cron job": lambda: [job(300 * n + n % 2) for n in range(30)],
    "yes in two chats": lambda: [
        begun(n, text=f"Can I leave plan {n}?", conversation=f"chat-{n}").answer().user("Yes").call("cancel").finish()
        for n in (0, 5)
    ],
}


@pytest.mark.parametrize("stories", REDELIVERED.values(), ids=REDELIVERED)
def test_a_job_that_is_delivered_again(stories):
    assert fired(*stories()) == TWICE


@pytest.mark.parametrize("stories", HEALTHY.values(), ids=HEALTHY)
def test_runs_that_only_look_alike(stories):
    assert fired(*stories()) == []


def test_the_later_run_is_the_waste_and_the_settings_can_allow_it():
    assert [alert.wasted_usd for alert in report(job(), job(30)).alerts] == [pytest.approx(2 * 0.00018)]
    assert fired(job(), job(30), rules={"duplicate_write": {"across_runs": False}}) == []


def test_a_job_that_fails_and_comes_back_each_minute_is_no_schedule():
    stories = [begun(60 * n).call("send_email").answer().end(error="crashed") for n in range(4)]
    assert fired(*stories) == [("duplicate_write", "redelivered", 4)]


def test_a_server_finds_it_across_a_restart_and_without_content(start):
    server = start(**QUIET)
    for story in (job(30), job()):
        server.send([without_content(span, content_facts_of(Hasher(), span), Seal("key")) for span in story.spans])
        server.restart(**QUIET)
    assert [(alert["rule"], alert["cause"], alert["count"]) for alert in server.alerts] == TWICE


@pytest.mark.parametrize(("after", "states"), [(30, ["ended"]), (700, [])])
def test_under_one_thread_id_nothing_is_announced_and_then_retracted(start, after, states):
    server = start(**QUIET).send(job(conversation="job-17"))
    for span in job(after, conversation="job-17").spans:
        server.send([span]).wait(11)
    assert [alert["state"] for alert in server.alerts] == states


def test_it_waits_for_the_span_that_names_the_user(start):
    server, stories = start(**QUIET), [begun(n).call("send_email").call("get") for n in (0, 5)]
    server.send(*stories).wait(11)
    for story, story.about["user.id"] in zip(stories, ("ada", "bob"), strict=True):
        server.send(story.finish()).wait(11)
    assert server.alerts == []


def test_any_order_of_arrival_gives_what_check_gives(start):
    chance, server = random.Random(0), start(**QUIET)
    stories = [job(217 * n) for n in range(MAX_COMPARED_WRITES + 8)]
    stories += [job(chance.uniform(0, 3000), text="Other.", user=chance.choice("ab")) for _ in range(8)]
    chance.shuffle(stories)
    for some in chunks(stories, 6):
        server.send(*some)
    assert_as_checked(server.wait(11), spans_of(*stories))
    assert MAX_COMPARED_WRITES in [alert["count"] for alert in server.alerts]


def test_one_more_run_of_a_long_series_loads_no_other(start, monkeypatch):
    server = start(**QUIET).send(*(job(n) for n in range(2 * MAX_COMPARED_WRITES)))
    loaded, facts_of = set(), server.stores.spans.facts_of

    def noting(*arguments):
        loaded.update(span.trace_id for span in facts_of(*arguments))
        return facts_of(*arguments)

    monkeypatch.setattr(server.stores.spans, "facts_of", noting)
    stories = job(100), job(101)
    assert [alert["count"] for alert in server.send(*stories).alerts] == [MAX_COMPARED_WRITES]
    assert loaded == set()


@pytest.mark.parametrize("order", [1, -1])
def test_one_of_the_two_is_a_long_run(start, order):
    server, stories = start(**QUIET), [work(begun().call("send_email"), MAX_SPANS_IN_TICK // 2 + 10).finish(), job(400)]
    for story in stories[::order]:
        server.send(story).wait(2, every=1)
    assert "redelivered" in [alert["cause"] for alert in server.alerts]
    assert_as_checked(server, spans_of(*stories))


def test_a_backtest_compares_writes_that_the_server_did_not(start, monkeypatch):
    monkeypatch.setattr(backtest, "chunks", lambda trace_ids, size: chunks(trace_ids, 1))
    server = start(**QUIET).send(*(job(n, tool) for n in (0, 30, 70) for tool in ("checkout", "send_email")))

    def tried(**settings):
        result = server.http.post("/api/backtest", json={"since": "1d", "settings": settings}).json()
        changes = [[(alert["tool"], alert["count"]) for alert in result[kind]] for kind in ("added", "removed")]
        return *changes, result["unchanged"]

    assert tried() == ([], [], {"duplicate_write": 1})
    assert tried(tools={"checkout": {"writes": True}, "send_*": {"writes": False}}) == (
        [("checkout", 3)],
        [("send_email", 3)],
        {},
    )
