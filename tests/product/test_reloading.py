"""Settings that change while a server runs."""

import json
import os
import signal
from pathlib import Path

import pytest
import yaml

from loopwatch.config.loading import SettingsFile
from loopwatch.server.reloading import RETRY_INTERVAL, SETTLE_TIME, TRUNCATED_SETTLE_TIME, Reloader
from loopwatch_collector.ingest.readers import WORTH_A_PROCESS
from loopwatch_collector.model.orders import key_of
from tests.support.receivers import Receiver
from tests.support.servers import Server, eventually
from tests.support.story import Story, loop

ANN = {"ann": {"role": "admin", "token": "ann-s3cr3t"}}
BOB = {"bob": {"role": "viewer", "token": "bob-s3cr3t"}}
CALLS = {"name": "calls", "trace": "cost_usd", "above": 1}
DOLLAR = {"prices": {"dollar": {"input": 1, "output": 0}}, "rules": {"cost_per_trace": False}}


class Edited:
    """A server in this process, and the file that it follows."""

    def __init__(self, start, path, settings):
        self.path, self.server = path, start(**settings)
        self.channels = {"slack_webhook_url": self.server.slack.url, "webhook_url": self.server.hook.url}
        path.write_text(self.text(**settings))
        file = SettingsFile(path)
        self.reloader = Reloader(self.server.service, file, file.read(), lambda: self.server.now)

    def text(self, **settings):
        return yaml.safe_dump(self.channels | settings, sort_keys=False)

    def save(self, **settings):
        self.path.write_text(self.text(**settings))
        return self.settle()

    def settle(self, seconds=SETTLE_TIME):
        self.reloader.look()
        self.server.now += seconds
        self.reloader.look()
        return self.server.wait(1)

    @property
    def state(self):
        return self.server.get("/api/status")["settings"]


@pytest.fixture
def edited(start, tmp_path):
    return lambda **settings: Edited(start, tmp_path / "loopwatch.yaml", settings)


def metric(server, name):
    return sum(float(line.split()[-1]) for line in server.page("/metrics").splitlines() if line.startswith(name))


def children_of(server):
    lists = Path(f"/proc/{server.process.pid}/task").glob("*/children")
    living = (pid for each in lists for pid in each.read_text().split())
    return {int(pid) for pid in living if Path(f"/proc/{pid}/cmdline").read_bytes()}


def spending(server, usd):
    story = Story(model="dollar", tokens=round(usd * 1e6), at=server.now).finish()
    story.spans[-1].attributes["tenant.id"] = "acme"
    return story


def test_rules_routes_and_channels_apply_and_nothing_is_told_or_counted_twice(edited, receiver):
    file = edited(rules={"tool_loop": False})
    assert file.server.send(loop()).alerts == []
    team = {"channels": {"team": {"type": "webhook", "url": receiver.url}}, "routes": [{"channels": "team"}]}
    server = file.save(**team).send(story := loop())
    assert ([alert["rule"] for alert in receiver.alerts], server.hook.alerts) == (["tool_loop"], [])
    spent = metric(server, "loopwatch_spend_usd_total")
    file.save(**team, tools={"other": {"polls": True}}, retention={"facts_days": 40}).send(story)
    assert (len(receiver.alerts), metric(server, "loopwatch_alerts_total")) == (1, 1)
    assert metric(server, "loopwatch_spend_usd_total") == spent > 0
    assert server.get("/api/status")["storage"]["facts_days"] == server.alerting.setup.kept.facts == 40


@pytest.mark.parametrize(
    "change",
    [{"custom_rules": [CALLS | {"above": 9}]}, {"custom_rules": []}, {"prices": {"dollar": {"input": 0, "output": 0}}}],
)
def test_a_changed_custom_rule_or_price_makes_no_false_alarm(edited, change):
    file = edited(custom_rules=[CALLS], **DOLLAR)
    server = file.server.send(story := spending(file.server, 2))
    file.save(**{"custom_rules": [CALLS], **DOLLAR, **change}).send(story).wait(20)
    assert ([alert["state"] for alert in server.alerts], len(server.hook.messages)) == (["ended"], 1)


def test_a_new_budget_reads_its_attribute_and_a_higher_limit_withdraws_its_order(edited):
    file, budget = edited(**DOLLAR), {"name": "tenants", "spend_by": "tenant.id", "above": 2, "stop": True}
    server = file.save(custom_rules=[budget], **DOLLAR)
    answer = server.http.post("/v1/traces", json=spending(server, 3).otlp())
    assert '["tenant.id"]' in answer.headers.values()
    [order] = server.wait(5).stores.orders.in_force(server.now)
    assert key_of("tenant.id", "acme") in order.keys
    file.save(custom_rules=[budget, CALLS | {"above": 99}], **DOLLAR)
    assert (server.stores.orders.in_force(server.now), len(server.hook.alerts)) == ([order], 1)
    file.save(custom_rules=[budget | {"above": 50}], **DOLLAR)
    assert (server.stores.orders.in_force(server.now), len(server.hook.messages)) == ([], 1)


def test_a_channel_keeps_its_pause_and_what_it_is_owed(edited, receiver):
    file = edited()
    file.server.hook.replies.append((429, {"Retry-After": "60"}, b""))
    file.server.send(loop())
    file.save(webhook_url=None)
    server = file.save(webhook_url=receiver.url).wait(20)
    assert receiver.requests == []
    server.wait(60).wait(60)
    assert (len(receiver.alerts), server.hook.alerts) == (1, [])


def test_a_live_run_stays_in_memory_and_keeps_its_alert_when_settings_change(edited, monkeypatch):
    file, story = edited(rules={"llm_calls_per_trace": False}), Story()
    for number in range(160):
        story.call(arguments={"page": number}, result=f"Page {number}")
    server, loads = file.server.send(story), []
    load = server.stores.spans.facts_of
    monkeypatch.setattr(server.stores.spans, "facts_of", lambda *given: loads.extend(found := load(*given)) or found)

    def grow():
        del story.spans[:]
        server.send(story.call(times=3))

    file.save(rules={"llm_calls_per_trace": False}, routes=[{"channels": "webhook"}])
    grow()
    file.save(rules={"llm_calls_per_trace": False, "step_limit": False})
    grow(), grow()
    assert (loads, [alert["count"] for alert in server.hook.alerts + server.alerts]) == ([], [3, 9])


def test_a_bad_file_leaves_the_old_settings_and_says_why_with_no_secret(edited, caplog):
    file = edited(custom_rules=[CALLS | {"above": 100}])
    server, good, before = file.server, file.path.read_text(), file.server.service.settings
    for text, why in {
        "": "is empty",
        "# Loopwatch\n": "is empty",
        good[:-2]: "cut off",
        "rules: {tool_lop: false}": "did you mean tool_loop",
        "users: {ann: {role: admin, token:s3cr3t}}": "unknown key",
        "admin_token: *s3cr3t": "in quotes",
        "routes: [{channels: 'https://hooks.example/s3cr3t'}]": "is no channel",
        good + "channels: {team: {type: slack, url: s3cr3t}}": "channel 'team'",
        good + "- {name: mine, sql: SELECT nothing FROM traces}": "custom rule 'mine'",
        None: "No such file",
    }.items():
        file.path.unlink() if text is None else file.path.write_text(text)
        file.reloader.look()
        server.now += SETTLE_TIME
        file.reloader.look()
        assert why in server.service.reloads.refusal and "s3cr3t" not in caplog.text
        assert server.service.settings is before
    assert "No such file" in server.page("/status") and "No such file" in caplog.text
    assert metric(server, "loopwatch_settings_refused") == 1
    file.save(custom_rules=[])
    assert (file.state["refusal"], metric(server, "loopwatch_settings_refused")) == (None, 0)


def test_a_file_that_is_being_written_is_left_to_settle(edited):
    file = edited(custom_rules=[CALLS])
    for text in ("", file.text(), file.text(custom_rules=[CALLS])):
        file.path.write_text(text)
        assert "calls" in file.settle(SETTLE_TIME / 2).alerting.setup.rules
        assert file.state["refusal"] is None


LIMITS = """rules:
  cost_per_trace:
    usd: 0.5
custom_rules:
  - name: users   # each of them
    spend_by: user
    above: 20
    stop: true
  - name: tenants
    spend_by: tenant.id
    limits:
      acme: 5
      beta: 7
    stop: true
"""


def following_limits(edited):
    file = edited()
    file.path.write_text(LIMITS)
    assert {"users", "tenants"} <= set(file.settle().alerting.setup.rules)
    return file


@pytest.mark.parametrize("edit", ["", "# Edited.\n", "tools: {think: {ignore: true}}\n"])
def test_no_part_of_a_file_that_is_left_half_written_lifts_a_limit(edited, edit):
    file = following_limits(edited)
    before = file.server.service.settings
    for length in range(len(LIMITS) - 1):
        file.path.write_text(edit + LIMITS[:length])
        for _ in range(3):
            file.reloader.look()
            file.server.now += RETRY_INTERVAL
        assert file.server.service.settings is before, LIMITS[:length]


def test_a_query_that_lacks_its_last_line_is_not_applied(edited):
    file, text = edited(), "custom_rules:\n  - name: rows\n    sql: |\n      SELECT service FROM traces\n"
    file.path.write_text(text + "      WHERE errors > 0\n")
    file.settle()
    file.path.write_text(text)
    assert "WHERE" in file.settle().service.settings.custom_rules[0].sql


@pytest.mark.parametrize("text", ["custom_rules:", "custom_rules:\r\n", "custom_rules: # ours\n  # - name: users\n"])
def test_a_file_that_ends_at_a_key_is_refused_for_good(edited, text):
    file = following_limits(edited)
    file.path.write_text(text)
    file.settle()
    file.reloader.is_asked = True
    assert "users" in file.settle(3600).alerting.setup.rules
    assert "ends at a key with no value" in file.state["refusal"]


@pytest.mark.parametrize("how", ["waiting", "signal", "rename"])
def test_the_last_rule_can_be_deleted(edited, tmp_path, how):
    file = following_limits(edited)
    written = tmp_path / "new" if how == "rename" else file.path
    written.write_text(LIMITS.partition("  - name: tenants")[0])
    written.replace(file.path)
    file.reloader.is_asked = how == "signal"
    file.settle()
    if how == "waiting":
        assert "may be half-written" in file.state["refusal"]
        file.settle(TRUNCATED_SETTLE_TIME)
    assert ({"users", "tenants"} & set(file.server.alerting.setup.rules), file.state["refusal"]) == ({"users"}, None)


def test_a_symlink_swap_and_a_secret_that_comes_later(edited, tmp_path, receiver):
    file = edited()
    (tmp_path / "new").write_text(file.text(channels={"team": {"type": "slack", "url_file": str(tmp_path / "url")}}))
    (tmp_path / "link").symlink_to("new")
    (tmp_path / "link").replace(file.path)
    assert "team" not in file.settle().alerting.senders
    (tmp_path / "url").write_text(receiver.url)
    assert "team" in file.settle(RETRY_INTERVAL).alerting.senders


def test_users_change_but_the_last_cannot_go(edited):
    file = edited(users=ANN)

    def answers():
        tokens = ("ann-s3cr3t", "bob-s3cr3t", "")
        return [
            file.server.http.get("/api/stats", headers={"Authorization": f"Bearer {t}"}).status_code for t in tokens
        ]

    file.save(users=BOB)
    assert answers() == [401, 200, 401]
    file.save(admin_token="only-after-a-restart")
    assert answers() == [401, 200, 401]
    assert "none left" in file.server.service.reloads.refusal


def test_what_needs_a_restart_is_named_while_the_rest_applies(edited, monkeypatch):
    file = edited()
    monkeypatch.setenv("LOOPWATCH_RETENTION__CONTENT_DAYS", "3")
    server = file.save(port=1234, hash_key="s3cr3t", custom_rules=[CALLS], retention={"content_days": 9})
    assert (file.state["need_restart"], "calls" in server.alerting.setup.rules) == (["port", "hash_key"], True)
    assert "port, hash_key" in server.page("/status") and "s3cr3t" not in server.page("/status")
    assert server.get("/api/status")["storage"]["content_days"] == 3
    file.save(custom_rules=[], retention={})
    assert file.state["need_restart"] == []


@pytest.mark.slow
def test_a_real_server_follows_a_new_file_past_a_hung_channel_and_outlives_sighup(tmp_path, receiver):
    with Receiver() as hung, Server(tmp_path, LOOPWATCH_WEBHOOK_URL=hung.url) as server:

        def send_large():
            body = json.dumps(loop().otlp()) + " " * WORTH_A_PROCESS
            server.http.post(
                "/v1/traces", content=body, headers={"content-type": "application/json"}
            ).raise_for_status()

        hung.gate.clear()
        send_large()
        eventually(server.alerts)
        (tmp_path / "url").write_text(hung.url)
        (tmp_path / "new").write_text("port: 1\nchannels: {team: {type: webhook, url_file: url}}\n")
        (tmp_path / "new").replace(tmp_path / "loopwatch.yaml")
        eventually(lambda: len(server.get("/api/channels")["channels"]) == 2)
        assert (server.get("/api/status")["settings"]["need_restart"], hung.requests) == ([], [])

        (tmp_path / "url").write_text(receiver.url)  # only a SIGHUP has this read again
        children = children_of(server)
        assert children
        for pid in (server.process.pid, *children):
            os.kill(pid, signal.SIGHUP)
        eventually(lambda: server.log.count("The settings were applied") == 2)
        send_large()
        eventually(lambda: receiver.alerts)
        assert children <= children_of(server)
        hung.gate.set()
        assert server.stop() == 0
