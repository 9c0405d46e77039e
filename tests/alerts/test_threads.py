"""Timelines of a problem's message in a Slack app's channel."""

import json
from itertools import pairwise

import pytest
from msgspec.structs import replace

from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.upkeep import DAY
from tests.alerts.test_delivery import silence
from tests.alerts.test_problem_messages import act, loop_from_now, loops_on
from tests.alerts.test_stopping import under_guard
from tests.support.slack import CHANNEL, texts_in
from tests.support.story import Story, loop


def channel(server):
    return server.get("/api/channels")["channels"][0]


def test_300_loops_are_one_message_and_an_update_every_few_seconds(start_with_app, slack):
    server = start_with_app()
    for second in range(15):
        version = "1.0" if second < 5 else "1.1"
        server.send(*(loop(user=f"user {n % 7}", service_version=version) for n in range(20)))
    server.wait(6)
    [message] = slack.messages.values()
    [problem] = server.get("/api/problems")["problems"]
    expected = {"Alerts": "300", "Users": "7", "Version": "1.0 to 1.1", "Status": "Nobody has it"}
    assert message.facts.items() >= (expected | {"Wasted": f"${problem['wasted_usd']:.2f}"}).items()
    assert min(later - earlier for earlier, later in pairwise(message.updated_at)) >= 5
    server.wait(300)
    [digest] = slack.replies
    assert (digest.title, digest.parent, digest.is_broadcast) == ("Tool loop in shop: 299 more", message.ts, True)


def test_digests_stay_in_the_thread_until_it_has_grown_tenfold_or_a_day_has_passed(start_with_app, slack):
    server = start_with_app().send(loop())
    for count, wait in (2, 301), (7, 301), (2, 301), (1, DAY):
        server.send(*(loop() for _ in range(count))).wait(wait)
    assert [reply.is_broadcast for reply in slack.replies] == [False, True, False, True]
    assert len(slack.posts) == 1


def test_a_run_that_burns_on_reaches_the_channel_and_others_like_it_do_not(start_with_app, slack):
    stories = [Story(history=2).call(times=3) for _ in range(3)]
    server = start_with_app().send(*stories).wait(301)
    for story in stories[:2]:
        server.send(story.call(times=30)).wait(301)
    burning = [reply.is_broadcast for reply in slack.replies if reply.title.startswith("Still burning")]
    assert burning == [True, False]


def test_what_is_done_on_the_dashboard_shows_and_a_regression_reaches_the_channel(start_with_app, slack):
    server = start_with_app().send(loop())
    [message] = slack.posts
    act(server, "acknowledge")
    server.wait(2)
    assert (message.title, message.facts["Status"]) == ("Acknowledged: Tool loop in shop", "Acknowledged by the admin")
    assert list(message.buttons) == ["Reopen", "Resolve", "Silence for…"]
    act(server, "resolve")
    assert server.wait(2) and message.facts["Status"] == "Resolved by the admin"
    server.send(loop_from_now(server, service_version="2.1")).wait(2)
    [reply] = slack.replies
    assert reply.is_broadcast and reply.title == message.title == "Regression in 2.1: Tool loop in shop"
    assert "Acknowledge" in message.buttons and slack.posts == [message]


def test_a_silence_shows_holds_the_news_and_ends_in_the_channel(start_with_app, slack):
    server = start_with_app().send(loop())
    [message] = slack.posts
    silence(server, "1h", service="shop")
    server.wait(2).send(loop(), *loops_on("shop", "find")).wait(600)
    assert (message.facts["Alerts"], message.facts["Silenced"][-16:]) == ("2", "UTC by the admin")
    assert list(slack.messages.values()) == [message]
    server.wait(3000).wait(6, every=2)
    assert ("Silenced" in message.facts, [reply.is_broadcast for reply in slack.replies]) == (False, [True])
    assert [post.facts["Tool"] for post in slack.posts] == ["search", "find"]


def test_a_restart_keeps_the_message_and_makes_the_updates_that_were_owed(start_with_app, slack):
    server = start_with_app().send(loop())
    act(server, "acknowledge")
    server.crash().wait(1)
    [message] = slack.messages.values()
    assert message.facts["Status"] == "Acknowledged by the admin"
    assert len(server.wait(6).crash().wait(6) and message.updated_at) == 1


@pytest.mark.parametrize("failing", ["threads", "deliveries"])
def test_a_store_that_fails_just_after_a_post_causes_no_second_message(start_with_app, slack, monkeypatch, failing):
    server = start_with_app()
    server.post(loop())
    server.judge()
    store, write = getattr(server.stores, failing), "put" if failing == "threads" else "write"

    works = getattr(store, write)

    def away(*arguments):
        if slack.posts:
            raise StoreError("away")
        works(*arguments)

    with monkeypatch.context() as patched, pytest.raises(StoreError):
        patched.setattr(store, write, away)
        server.wait(1)
    if failing == "threads":
        server.wait(2)
    server.crash().wait(2).wait(301)
    assert (len(slack.messages), channel(server)["sent"], channel(server)["pending"]) == (1, 1, 0)


def test_a_deleted_message_comes_back_only_with_a_new_alert(start_with_app, slack):
    server = start_with_app().send(loop()).wait(6)
    slack.delete(slack.posts[0])
    server.send(loop(), loop()).wait(2)
    [message] = slack.posts
    assert message.facts["Alerts"] == "3"
    server.wait(6).wait(6)
    slack.delete(message)
    server.wait(301)  # the digest finds it gone
    [message] = slack.messages.values()
    assert "Acknowledge" in message.buttons
    slack.delete(message)
    act(server, "resolve")
    assert server.wait(6).wait(301) and slack.messages == {}


def test_a_rate_limit_on_updates_is_kept_and_delays_no_new_alert(start_with_app, slack):
    server = start_with_app().send(loop())
    slack.failures["chat.update"].append((429, "ratelimited", {"Retry-After": 40}))
    act(server, "resolve")
    server.wait(2).send(loop(service="desk")).wait(30, every=10)
    assert [post.title for post in slack.posts] == ["Tool loop in shop", "Tool loop in desk"]
    assert (slack.calls["chat.update"], channel(server)["is_failing"]) == ([], False)
    assert server.wait(10) and slack.posts[0].title == "Resolved: Tool loop in shop"


def test_a_rate_limit_on_posts_is_kept(start_with_app, slack):
    slack.failures["chat.postMessage"].append((429, "ratelimited", {"Retry-After": 20}))
    server = start_with_app().send(loop()).wait(15, every=5)
    assert slack.posts == []
    assert server.wait(6) and len(slack.posts) == 1


def test_updates_that_fail_show_on_the_status_page_until_one_works(start_with_app, slack):
    server = start_with_app().send(loop())
    slack.failures["chat.update"] += [(503, "service_unavailable", {})] * 3
    act(server, "resolve")
    assert channel(server.wait(2))["is_failing"]
    assert not channel(server.wait(16, every=2))["is_failing"] and slack.posts[0].title.startswith("Resolved")


@pytest.mark.slow
def test_many_busy_problems_stay_within_the_update_limit_and_a_persons_action_goes_first(start_with_app, slack):
    tools = [f"tool_{n}" for n in range(20)]
    server = start_with_app().send(*loops_on("shop", *tools)).wait(20, every=1)
    for _ in range(4):
        server.send(*loops_on("shop", *tools)).wait(16, every=0.5)
    last = max(slack.posts, key=lambda post: post.updated_at[-1])
    [problem] = server.send(*loops_on("shop", *tools)).get("/api/problems", tool=last.facts["Tool"])["problems"]
    server.http.post(f"/api/problems/{problem['id']}/resolve").raise_for_status()
    assert server.wait(2, every=0.5) and last.title.startswith("Resolved")
    server.wait(30, every=0.5)
    assert [post.facts["Alerts"] for post in slack.posts] == ["6"] * 20


def test_the_message_follows_a_run_whose_cause_changes(start_with_app, slack):
    story = Story().call(times=3)
    server = start_with_app().send(story)
    [message], [before] = slack.posts, server.alerts
    story.call(error="The index is corrupt.", times=9)
    [after] = [alert for alert in server.send(story).wait(12, every=6).alerts if alert["id"] == before["id"]]
    assert after["problem_id"] != before["problem_id"]
    assert message.facts["Cause"] == after["cause"] and after["problem_id"] in message.buttons["Resolve"]["value"]
    assert [each for each in slack.messages.values() if "Tool loop" in each.title] == [message]


def change(server, alert_id, **changes):
    before = server.stores.alerts.by_id([alert_id])[alert_id]
    server.alerting.outbox.record([(before, replace(before, **changes))], server.now)
    return server.wait(12, every=6)


def test_a_false_alarm_loses_its_buttons_and_a_real_one_then_reaches_the_channel(start_with_app, slack):
    server = start_with_app().send(loop())
    change(server, server.alerts[0]["id"], state="retracted")
    [message], [reply] = slack.posts, slack.replies
    assert (message.title, message.buttons) == ("False alarm: Tool loop in shop", {})
    assert (reply.title, reply.is_broadcast) == (message.title, False)
    server.send(loop()).wait(301)
    assert (message.title, slack.replies[1].is_broadcast) == ("Tool loop in shop", True)


def test_an_alert_that_leaves_others_behind_gets_a_message_and_the_last_to_leave_says_so(start_with_app, slack):
    server = start_with_app().send(loop(), loop())
    for alert in server.alerts:
        change(server, alert["id"], cause="repeated_error")
    left, joined = slack.posts
    assert (left.title, left.buttons, joined.facts["Alerts"]) == ("Moved: Tool loop in shop", {}, "2")


def test_erasure_blanks_the_message_and_expiry_leaves_it(start_with_app, slack):
    server = start_with_app().send(loop(), loop(service="desk")).wait(12, every=2)
    server.alerting.erase("service", "desk")
    server.wait(6).wait(31 * DAY).alerting.expire()
    server.wait(12, every=6)
    erased, expired = sorted(slack.posts, key=lambda post: post.title)
    assert ("have been erased" in erased, "desk" in erased, erased.buttons) == (True, False, {})
    assert expired.title == "Tool loop in shop"


def test_text_from_spans_stays_text_and_within_slacks_limits(start_with_app, slack):
    name = "<!channel> <@U0ANA> *b* <https://evil.example|x> " + "&" * 190
    story = under_guard(Story(name, service_version=name, deployment_environment=name), "a")
    start_with_app({"include_content": True}).send(story.call(name, {"q": name * 9}, name * 9, times=4))
    [message] = slack.posts
    assert {"Stop this run", "Pause"} <= message.buttons.keys()
    for text in (message.content["text"], *(each["text"] for each in texts_in(message.content))):
        assert "<" not in text.replace("<http://localhost:4318/", "")


@pytest.mark.parametrize("include_content", [False, True])
def test_content_stays_out_unless_it_is_asked_for(start_with_app, slack, include_content):
    def private():
        return Story().call(arguments={"q": "Oslo 4711"}, result="No Oslo 4711.", times=3).finish()

    start_with_app({"include_content": include_content}).send(private()).send(private()).wait(301)
    assert ["Oslo 4711" in message for message in slack.messages.values()] == [include_content] * 2
    assert slack.posts[0].updated_at


def test_an_idle_channel_makes_no_query_for_its_messages(start_with_app, stores, monkeypatch):
    server = start_with_app().send(loop()).wait(18, every=6)
    if stores.database.folder:
        monkeypatch.setattr(stores.database, "raw", None)
    server.now += 1
    assert server.alerting.senders["ops"].run() == 1


def test_alerts_wait_for_the_app_to_be_invited(start_with_app, slack):
    slack.is_invited = False
    server = start_with_app().send(loop()).wait(3).send(loop(), loop()).wait(9, every=3)
    assert "the app is not in #alerts" in server.page("/status")
    assert "S3cr3t" not in server.page("/status") + json.dumps(server.get("/api/status"))
    slack.is_invited = True
    assert server.http.post("/api/channels/ops/test").json() == {"error": None}
    server.wait(4, every=2)
    assert [post.title for post in slack.posts] == ["Loopwatch test", "Tool loop in shop"]
    assert (slack.posts[1].facts["Alerts"], channel(server)["sent"]) == ("3", 3)


def test_what_came_while_the_app_was_not_invited_is_one_digest(start_with_app, slack):
    slack.is_invited = False
    server = start_with_app().send(loop(), loop(), loop()).wait(3, every=1).send(*(loop() for _ in range(9)))
    slack.is_invited = True
    server.http.post("/api/channels/ops/test")
    server.wait(6, every=1)
    assert [reply.title for reply in slack.replies] == ["Tool loop in shop: 11 more"]


@pytest.mark.parametrize(("name", "given"), [("oncall", "#alerts"), ("ops", CHANNEL), ("oncall", CHANNEL)])
def test_a_renamed_entry_or_the_channels_id_keeps_the_messages(start_with_app, slack, name, given):
    server = start_with_app().send(loop())
    server.restart(slack_webhook_url=None, webhook_url=None, channels={name: slack.settings(channel=given)})
    act(server.send(loop()), "acknowledge")
    [message] = server.wait(6) and slack.posts
    assert (message.facts["Alerts"], message.facts["Status"]) == ("2", "Acknowledged by the admin")


def test_a_rate_limit_on_posts_delays_no_update(start_with_app, slack):
    server = start_with_app().send(loop())
    slack.failures["chat.postMessage"].append((429, "ratelimited", {"Retry-After": 60}))
    [problem] = server.get("/api/problems")["problems"]
    server.wait(2).send(loop(service="desk")).http.post(f"/api/problems/{problem['id']}/resolve")
    assert server.wait(2) and [post.title for post in slack.posts] == ["Resolved: Tool loop in shop"]


def test_a_deleted_message_comes_back_once_with_a_regression(start_with_app, slack):
    server = start_with_app().send(loop())
    act(server, "resolve")
    slack.delete(server.wait(2) and slack.posts[0])
    server.send(loop_from_now(server)).wait(8, every=1)
    [message] = slack.messages.values()
    assert message.title.startswith("Regression") and "Acknowledge" in message.buttons


@pytest.mark.slow
def test_two_channels_share_the_update_limit_and_a_new_action_passes_a_bulk_one(start, slack):
    server = start(slack_webhook_url=None, webhook_url=None, channels={"a": slack.settings(), "b": slack.settings()})
    slack.clock = lambda: server.now
    server.send(*loops_on("shop", *(f"tool_{n}" for n in range(28)))).wait(130, every=1)
    assert len(slack.posts) == 56
    slack.limited.clear()
    server.http.post("/api/alerts/acknowledge").raise_for_status()
    waiting = next(post for post in server.wait(5, every=0.5) and slack.posts[::-1] if not post.updated_at)
    [problem] = server.get("/api/problems", tool=waiting.facts["Tool"])["problems"]
    server.http.post(f"/api/problems/{problem['id']}/resolve").raise_for_status()
    assert server.wait(4, every=0.5) and waiting.title.startswith("Resolved")
    server.wait(80, every=0.5)
    assert (slack.limited, [post for post in slack.posts if "Acknowledge" in post.buttons]) == ([], [])
