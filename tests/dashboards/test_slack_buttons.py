"""Presses of a Slack app's buttons. Slack's SDK carries each over a socket, and the test waits for its effect."""

import pytest

from loopwatch_collector.store.errors import StoreError
from loopwatch_collector.store.upkeep import DAY
from loopwatch_dashboards.slack import sockets
from tests.alerts.test_delivery import silence
from tests.alerts.test_orders import heard
from tests.alerts.test_problem_messages import act, loop_from_now, loops_on
from tests.alerts.test_stopping import looping, obey
from tests.support.servers import eventually
from tests.support.slack import APP_TOKEN
from tests.support.story import Story, loop

ANA, BO = "ana in Slack", "bo in Slack"
PING_TIMEOUT = 15  # seconds, a little less than the SDK takes to give up on a socket by itself


@pytest.fixture
def deliver(slack, monkeypatch):
    """Delivers payloads, waits until each has been dealt with, and gives the message time to be updated."""
    done, take_press = [], sockets.take_press
    monkeypatch.setattr(sockets, "take_press", lambda *arguments: done.append(take_press(*arguments)))

    def delivered(server, *payloads):
        server.service.slack_sockets.maintain(is_leader=True)
        done.clear()
        for payload in payloads:
            slack.deliver(payload)
        eventually(lambda: len(done) == len(payloads))
        return server.wait(2)

    return delivered


@pytest.fixture
def press(slack, deliver):
    return lambda server, label, **options: deliver(server, slack.press_of(slack.posts[0], label, **options))


def history(server):
    [problem] = server.get("/api/problems")["problems"]
    return [(event["action"], event["by"]) for event in server.get(f"/api/problems/{problem['id']}")["history"]]


def activity(server):
    return sorted((action["by"], action["what"].split()[0]) for action in server.get("/api/activity")["actions"])


def test_a_problem_is_acknowledged_resolved_and_reopened_under_a_name(start_with_app, slack, press):
    server = start_with_app().send(loop())
    [message] = slack.posts
    assert press(server, "Acknowledge") and message.facts["Status"] == f"Acknowledged by {ANA}"
    assert press(server, "Resolve", user="U0BO") and message.facts["Status"] == f"Resolved by {BO}"
    assert press(server, "Reopen") and message.facts["Status"] == "Nobody has it"
    assert (history(server), slack.private) == ([("acknowledged", ANA), ("resolved", BO), ("reopened", ANA)], [])


def test_presses_at_once_and_their_copies_act_once(start_with_app, slack, deliver):
    server = start_with_app().send(looping())
    [message] = slack.posts
    labels = ("Acknowledge", None), ("Silence for…", "1 hour"), ("Stop this run", None), ("Pause", None)
    presses = [slack.press_of(message, label, choice=choice) for label, choice in labels for _ in range(3)]
    deliver(server, *presses, *presses)
    assert history(server) == [("acknowledged", ANA)]
    assert activity(server) == [(ANA, "added"), (ANA, "asked"), (ANA, "paused")]
    assert sorted(order["kind"] for order in heard(server)) == ["pause", "stop"]


def test_a_copy_of_a_press_does_not_repeat_what_was_undone_even_after_a_restart(start_with_app, slack, deliver, press):
    server = start_with_app().send(looping())
    [message] = slack.posts
    presses = slack.press_of(message, "Pause"), slack.press_of(message, "Silence for…", choice="1 day")
    deliver(server, *presses)
    assert (message.facts["Paused"], "Silenced" in message.facts) == (f"By {ANA}", True)
    press(press(server, "Resume"), "End silence")
    slack.drop_sockets()
    deliver(server.crash(), *presses)
    assert (heard(server), server.get("/api/silences")["silences"]) == ([], [])
    assert {"Paused", "Silenced"}.isdisjoint(message.facts)


def test_the_second_person_is_told_who_was_first(start_with_app, slack, deliver):
    server = start_with_app().send(looping())
    labels = ("Acknowledge", None), ("Silence for…", "1 hour"), ("Stop this run", None), ("Pause", None)
    first, second = (
        [slack.press_of(slack.posts[0], label, user, choice=choice) for label, choice in labels]
        for user in ("U0ANA", "U0BO")
    )
    deliver(deliver(server, *first), *second)
    assert [(user, text.startswith(ANA)) for user, text in slack.private] == [("U0BO", True)] * 4


def test_a_press_on_an_outdated_message_closes_no_regression(start_with_app, slack, deliver):
    server = start_with_app().send(loop())
    late = slack.press_of(slack.posts[0], "Resolve")
    act(server, "resolve")
    deliver(server.send(loop_from_now(server, service_version="2.1")), late)
    assert slack.posts[0].title.startswith("Regression in 2.1") and "it came back in 2.1" in slack.private[0][1]


def test_a_button_that_takes_the_place_of_one_that_does_not_ask_does_ask(start_with_app, slack, press):
    server = start_with_app().send(looping())
    [message] = slack.posts
    press(server, "Silence for…", choice="1 hour")
    for label in "Acknowledge", "Resolve":
        place = list(message.buttons).index(label)
        successor = list(press(server, label) and message.buttons.values())[place]
        assert "confirm" in successor


def test_an_old_resume_ends_no_newer_pause(start_with_app, slack, press, deliver):
    server = press(start_with_app().send(looping()), "Pause")
    late = slack.press_of(slack.posts[0], "Resume")
    deliver(press(press(server, "Resume"), "Pause", user="U0BO"), late)
    assert [order["kind"] for order in heard(server)] == ["pause"]
    assert slack.private[0][1].startswith(f"{BO} has paused")


def test_a_press_whose_update_is_held_up_is_answered_in_private(start_with_app, slack, press):
    server = start_with_app().send(loop())
    slack.failures["chat.update"].append((429, "ratelimited", {"Retry-After": 40}))
    press(press(server, "Acknowledge"), "Silence for…", choice="1 hour")
    assert [text[:5] for _, text in slack.private] == ["Done."]


def test_a_silence_within_a_wider_and_longer_one_is_not_added(start_with_app, slack, press):
    server = start_with_app().send(loop())
    silence(server, "1w", service="shop")
    press(server.wait(2), "Silence for…", choice="1 hour")
    assert len(server.stores.silences.all()) == 1 and slack.private[0][1].startswith("A wider silence")


def test_a_silence_lasts_the_chosen_time_and_holds_only_its_problem(start_with_app, slack, press):
    server = start_with_app().send(*loops_on("*", "*"))
    press(server, "Silence for…", choice="4 hours")
    [silence] = server.stores.silences.all().values()
    assert (silence.expires - silence.created, silence.by) == (4 * 3600, ANA)
    assert server.send(loop()).wait(2) and len(slack.posts) == 2


def test_stop_and_pause_ask_first_and_are_offered_only_where_a_guard_would_obey(start_with_app, slack):
    server = start_with_app().send(Story("desk").call(times=4)).wait(1).send(story := looping())
    unguarded, guarded = slack.posts
    assert list(unguarded.buttons) == ["Acknowledge", "Resolve", "Silence for…"]
    assert [label for label, button in guarded.buttons.items() if "confirm" in button] == ["Stop this run", "Pause"]
    server.send(story.finish()).wait(61)
    assert list(guarded.buttons)[3:] == ["Pause"]


def test_the_message_shows_what_came_of_a_stop(start_with_app, slack, press):
    server = start_with_app().send(story := looping())
    [message] = slack.posts
    press(server, "Stop this run")
    assert (message.facts["Run"], "Stop this run" in message.buttons) == (f"Being stopped by {ANA}", False)
    server.send(obey(story, heard(server)[0])).wait(6)
    assert message.facts["Run"] == f"Stopped by {ANA}"
    server.send(story.call(times=2)).wait(6)
    assert message.facts["Run"].startswith("Not stopped")


def test_of_several_runs_the_costliest_is_stopped_and_the_next_is_offered(start_with_app, slack, press):
    cheap, costly = looping("a"), looping("b", tokens=9000)
    server = start_with_app().send(cheap, costly).wait(6)
    [message] = slack.posts
    assert "1 other run will go on" in message.buttons["Stop this run"]["confirm"]["text"]["text"]
    press(server, "Stop this run")
    stops = {alert["trace_id"]: server.get(f"/api/alerts/{alert['id']}")["stop"]["state"] for alert in server.alerts}
    assert stops == {cheap.trace_id: "running", costly.trace_id: "asked"}
    assert f"Being stopped by {ANA}" in message and "Stop this run" in message.buttons


def test_a_press_that_comes_too_late_says_so(start_with_app, slack, deliver):
    server = start_with_app().send(story := looping())
    stop, pause = (slack.press_of(slack.posts[0], label) for label in ("Stop this run", "Pause"))
    deliver(deliver(server.send(story.finish()).wait(2 * DAY), stop), pause)
    ended, unguarded = (text for _, text in slack.private)
    assert (ended, "It was not paused" in unguarded, heard(server)) == ("This run has already ended.", True, [])


def test_a_pause_that_is_ignored_says_so(start_with_app, slack, press):
    server = press(start_with_app().send(looping()), "Pause")
    server.wait(5).send(Story().call("find").finish()).wait(16)
    assert slack.posts[0].facts["Paused"] == f"By {ANA}, but it has gone on spending"


def test_without_users_only_the_apps_own_workspace_may_press(start_with_app, slack, press):
    server = press(start_with_app().send(loop()), "Resolve", user="U0EVE", workspace="T0THEIRS")
    [(user, text)] = slack.private
    assert (user, text.startswith("Only members of the workspace"), history(server)) == ("U0EVE", True, [])


def test_with_users_only_those_who_are_mapped_may_press_by_their_role(start_with_app, slack, press):
    users = {"a.berg": {"role": "responder", "slack": "U0ANA"}, "bo": {"role": "viewer", "slack": "U0BO"}}
    server = start_with_app(users=users).send(loop())
    for user in ("U0BO", "U0EVE", "U0ANA"):
        press(server, "Resolve", user=user)
    told = dict(slack.private)
    assert "yours is viewer" in told.pop("U0BO") and "slack: U0EVE" in told.pop("U0EVE") and not told
    assert history(server) == [("resolved", "a.berg")]


def test_a_press_while_the_store_is_away_says_so_and_can_be_made_again(start_with_app, slack, press, monkeypatch):
    server = start_with_app().send(loop())

    def away(*arguments):
        raise StoreError("away")

    with monkeypatch.context() as patched:
        patched.setattr(server.stores.problems.history, "add", away)
        press(server, "Resolve")
    assert "can't reach its store" in slack.private[0][1]
    assert history(press(server, "Resolve")) == [("resolved", ANA)]


def test_a_message_whose_answer_was_lost_works_and_then_points_to_its_twin(start_with_app, slack, press):
    slack.loses_answers = 1
    server = start_with_app().send(loop()).wait(3)
    stray, kept = slack.posts
    press(server, "Acknowledge").wait(2)
    assert (kept.facts["Status"], "Another message" in stray, stray.buttons) == (f"Acknowledged by {ANA}", True, {})


def test_payloads_that_are_not_ours_are_acknowledged_and_change_nothing(start_with_app, slack, deliver):
    server = start_with_app().send(loop())
    ours = slack.press_of(slack.posts[0], "Resolve")
    action = ours["actions"][0]
    others = [ours | {"actions": [action | change]} for change in ({"action_id": "x"}, {"value": "0123 0"})]
    deliver(server, {"type": "view_submission"}, ours | {"actions": []}, *others)
    [(_, text)] = slack.private
    assert ("give each an app of its own" in text, history(server)) == (True, [])


@pytest.mark.parametrize("ending", ["drop_sockets", "ask_to_reconnect"])
def test_a_socket_that_ends_is_opened_again(start_with_app, slack, press, ending):
    server = press(start_with_app().send(loop()), "Acknowledge")
    [old] = slack.sockets
    getattr(slack, ending)()
    eventually(lambda: server.service.slack_sockets.maintain(is_leader=True) or {*slack.sockets} - {old}, PING_TIMEOUT)
    assert history(press(server, "Resolve"))[-1] == ("resolved", ANA)


def test_buttons_that_cannot_work_show_on_the_status_page_until_they_do(start_with_app, slack):
    scopes = slack.scopes.pop(APP_TOKEN)
    server = start_with_app()
    server.service.slack_sockets.maintain(is_leader=True)
    assert "the app token is wrong" in server.page("/status")
    slack.scopes[APP_TOKEN] = scopes
    eventually(lambda: server.service.slack_sockets.maintain(is_leader=True) or slack.sockets)
    assert server.get("/api/channels")["channels"][0]["buttons_error"] is None


@pytest.mark.slow
def test_an_app_whose_socket_mode_is_off_is_retried_with_a_backoff_and_named(start_with_app, slack):
    slack.has_socket_mode, server = False, start_with_app()
    eventually(lambda: server.service.slack_sockets.maintain(is_leader=True) or "Socket Mode" in server.page("/status"))
    assert len(slack.calls["apps.connections.open"]) == sockets.DROPS_BEFORE_ERROR + 1


def test_a_server_that_is_not_the_leader_does_not_listen(start_with_app, slack):
    listening = start_with_app().service.slack_sockets
    listening.maintain(is_leader=False)
    assert slack.calls["apps.connections.open"] == []
    listening.maintain(is_leader=True)
    eventually(lambda: slack.sockets)
    listening.maintain(is_leader=False)
    eventually(lambda: not slack.sockets)
