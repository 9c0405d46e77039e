"""Setting a Slack app up, and what its test says when that went wrong."""

import json
import logging

import pytest

from loopwatch.config.loading import load_settings
from loopwatch.errors import UserError
from loopwatch.server.service import build_channels
from loopwatch_alerts.notify.channels.channel import DeliveryError, Notification
from loopwatch_alerts.notify.channels.settings import ChannelSettings
from tests.support.servers import loopwatch
from tests.support.slack import APP_TOKEN, BOT_TOKEN, CHANNEL

TEST = Notification("msg_1", "test", "http://localhost:4318")


def refusal(slack, **settings):
    with pytest.raises(DeliveryError) as raised:
        ChannelSettings(**slack.settings(**settings)).build().send(TEST)
    assert "S3cr3t" not in str(raised.value)
    return raised.value


def test_the_manifests_scopes_are_enough(slack):
    manifest = json.loads(loopwatch("slack", "manifest", "--name", "Loopwatch staging").stdout)
    assert manifest["display_information"]["name"] == "Loopwatch staging"
    assert manifest["settings"]["socket_mode_enabled"] and manifest["settings"]["interactivity"]["is_enabled"]
    slack.scopes[BOT_TOKEN] = set(manifest["oauth_config"]["scopes"]["bot"])
    ChannelSettings(**slack.settings()).build().send(TEST)
    assert [message.title for message in slack.posts] == ["Loopwatch test"]


@pytest.mark.parametrize("channel", ["alerts", f" {CHANNEL}\n", f"https://ours.slack.com/archives/{CHANNEL}"])
def test_a_channel_is_given_by_its_name_its_id_or_its_link(slack, channel):
    ChannelSettings(**slack.settings(channel=channel)).build().send(TEST)
    assert len(slack.posts) == 1


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"bot_token": "xoxb-old"}, ["the bot token is wrong"]),
        ({"app_token": "xapp-old"}, ["the app token is wrong"]),
        ({"bot_token": "xoxb-old", "app_token": "xapp-old"}, ["the bot token is wrong", "the app token is wrong"]),
        ({"bot_token": APP_TOKEN, "app_token": BOT_TOKEN}, ["not_allowed_token_type", "begins with xapp-"]),
        ({"channel": "#alrets"}, ["#alrets doesn't exist"]),
    ],
)
def test_a_test_names_the_wrong_setting(slack, settings, named):
    error = str(refusal(slack, **settings))
    assert [words for words in named if words not in error] == []
    assert slack.posts == []


@pytest.mark.parametrize(("token", "scope"), [(BOT_TOKEN, "chat:write"), (APP_TOKEN, "connections:write")])
def test_a_test_names_a_missing_scope(slack, token, scope):
    slack.scopes[token] = {"commands"}
    assert f"lacks the scope {scope}" in str(refusal(slack))


def test_a_test_names_a_channel_that_the_app_is_not_in(slack):
    slack.is_invited = False
    assert "the app is not in #alerts; type /invite" in str(refusal(slack))


def test_a_test_finds_tokens_of_two_apps(slack):
    slack.app_id = "A0OTHER"
    assert "different apps" in str(refusal(slack))


@pytest.mark.parametrize(
    ("failure", "permanent", "retry_after"),
    [
        ((429, "ratelimited", {"Retry-After": 17}), False, 17),
        ((200, "rate_limited", {}), False, 30),
        ((200, "internal_error", {}), False, None),
        ((502, f"<h1>Bad gateway for {BOT_TOKEN}</h1>", {}), False, None),
        ((200, f"Sign in to send {BOT_TOKEN}", {}), False, None),
        ((200, "token_revoked", {}), True, None),
        ((200, "is_archived", {}), True, None),
    ],
)
def test_failures_are_sorted_and_no_token_reaches_a_log(slack, caplog, failure, permanent, retry_after):
    caplog.set_level(logging.DEBUG)
    slack.failures["chat.postMessage"].append(failure)
    with pytest.raises(DeliveryError) as raised:
        ChannelSettings(**slack.settings()).build().post({"text": "Hello"})
    assert (raised.value.permanent, raised.value.retry_after) == (permanent, retry_after)
    assert "S3cr3t" not in caplog.text + str(raised.value)


def test_variables_and_files_set_it_up(slack, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(f"\ufeff{BOT_TOKEN}\r\n")
    given = slack.settings(bot_token=None, bot_token_file=str(tmp_path / "token"), app_token=None, app_token_env="APP")
    (tmp_path / "loopwatch.yaml").write_text(json.dumps({"channels": {"ops": given}}))
    for name, value in (slack.variables | {"APP": APP_TOKEN}).items():
        monkeypatch.setenv(name, value)
    channels = build_channels(load_settings(tmp_path / "loopwatch.yaml"))
    for _, channel in channels.values():
        channel.send(TEST)
    assert (list(channels), len(slack.posts)) == (["slack_app", "ops"], 2)


TOKENS = f"    bot_token: {BOT_TOKEN}\n    app_token: {APP_TOKEN}\n"
APP = "channels:\n  ops:\n    type: slack_app\n"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (f"{APP}{TOKENS}    channel: #alerts", "in quotes"),
        (f"{APP}{TOKENS}    channel: {BOT_TOKEN}", "its channel is a token"),
        (f"{APP}    bot_token: {BOT_TOKEN}\n    channel: C1", "app_token_env"),
        (f"{APP}{TOKENS}    channel: C1\n    url: http://localhost", "takes url"),
        (f"{APP}    bot_token: Bearer {BOT_TOKEN}\n    app_token: a\n    channel: C1", "has a space"),
        (f"slack_bot_token: {BOT_TOKEN}", "also needs LOOPWATCH_SLACK_APP_TOKEN and LOOPWATCH_SLACK_CHANNEL"),
        ("users: {ana: {role: admin, slack: '@ana'}}", "Copy member ID"),
        ("users: {ana: {role: admin, slack: U1}, bo: {role: viewer, slack: U1}}", "must differ"),
    ],
)
def test_a_mistake_in_the_file_is_named_and_shows_no_token(tmp_path, text, named):
    (tmp_path / "loopwatch.yaml").write_text(text)
    with pytest.raises(UserError, match=named) as raised:
        build_channels(load_settings(tmp_path / "loopwatch.yaml"))
    assert "S3cr3t" not in str(raised.value)
