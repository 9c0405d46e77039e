"""Users, their roles, and the record of what they did."""

import html
import re

import pytest
from fastapi.routing import iter_route_contexts
from itsdangerous import TimestampSigner

from loopwatch.cli.client import Api
from loopwatch.config.loading import load_settings
from loopwatch.config.settings import Settings
from loopwatch.errors import UserError
from loopwatch.server.checks import check_access
from loopwatch_dashboards.web.roles import open_to
from tests.support.story import Story, loop

ROLES = {"vera": "viewer", "raj": "responder", "ada": "admin"}
USERS = {name: {"role": role, "token": f"token-of-{name}"} for name, role in ROLES.items()}
SILENCE = {"service": "shop", "duration": "1h", "reason": "known"}


def bearer(name):
    return {"Authorization": f"Bearer token-of-{name}"}


def session(server, name):
    cookie = server.http.post("/login", data={"token": f"token-of-{name}"}).headers["set-cookie"].partition(";")[0]
    server.http.cookies.clear()
    return {"Cookie": cookie}


def silences(server):
    return server.http.get("/api/silences", headers=bearer("vera")).json()["silences"]


def test_a_viewer_is_refused_every_change_and_a_responder_only_erasure_backtests_and_imports(start):
    http, refused = start(users=USERS).http, {name: set() for name in USERS}
    changes = {
        (method, route.path)
        for route in iter_route_contexts(http.app.routes)
        for method in route.methods or ()
        if method not in ("GET", "HEAD") and not route.path.startswith(("/v1/", "/log", "/mcp"))
    }
    for method, path in changes:
        for name in USERS:
            if http.request(method, re.sub(r"{.*?}", "x", path), headers=bearer(name)).status_code == 403:
                refused[name].add(path)
    for_admins = {
        "/api/erase",
        "/api/backtest",
        *(f"/api/import{step}" for step in ("", "/spans", "/judge", "/findings")),
    }
    assert refused == {"vera": {path for _, path in changes}, "raj": for_admins, "ada": set()}


def test_a_new_route_is_for_admins_until_it_says_otherwise(start):
    http = start(users=USERS).http
    http.app.post("/api/undeclared")(lambda: "changed")
    http.app.post("/api/reading")(open_to("viewer")(lambda: "read"))
    for path, expected in ("/api/undeclared", [403, 403, 200]), ("/api/reading", [200, 200, 200]):
        assert [http.post(path, json={}, headers=bearer(name)).status_code for name in USERS] == expected
        assert http.post(path, json={}).status_code == 401


def test_sessions_follow_the_settings_at_once(start):
    server = start(users=USERS)
    cookies = {name: session(server, name) for name in USERS}
    users = {"vera": USERS["vera"] | {"role": "responder"}, "raj": USERS["raj"] | {"token": "new"}, "eve": USERS["ada"]}
    server.service.people.replace(Settings(users=users).people)
    answers = {name: server.http.post("/silences", data=SILENCE, headers=cookies[name]).status_code for name in USERS}
    assert answers == {"vera": 303, "raj": 401, "ada": 401}


def test_a_session_of_the_released_version_is_still_the_admins(start):
    signer = TimestampSigner("root", salt="session", key_derivation="hmac", digest_method="sha256")
    server = start(users=USERS, admin_token="root")
    server.http.post("/silences", data=SILENCE, headers={"Cookie": f"loopwatch_session={signer.sign('a').decode()}"})
    assert [each["by"] for each in silences(server)] == ["the admin"]


def test_actions_say_who_took_them_and_keep_no_erased_name(start):
    server = start(users=USERS).send(loop())
    server.http.headers.update(bearer("raj"))
    server.http.post("/silences", data=SILENCE)
    assert "by raj" in server.page("/status")
    for path in f"/silences/{silences(server)[0]['id']}/end", "/api/services/shop/pause", "/api/services/shop/resume":
        assert not server.step(1).http.post(path).is_error
    assert [(each["by"], each["what"], each["service"]) for each in server.get("/api/activity")["actions"]] == [
        ("raj", what, "shop")
        for what in ("resumed a service", "paused a service", "ended a silence", "added a silence for 1h")
    ]
    server.step(1).http.post("/api/erase", json={"kind": "service", "name": "shop"}, headers=bearer("ada"))
    page = server.page("/activity")
    assert "<strong>ada</strong> erased a service" in page and "shop" not in page


def test_a_login_offers_the_action_again_and_never_takes_it(start):
    server = start(users=USERS)
    asked = server.http.post("/silences", data=SILENCE, headers={"Referer": "http://localhost:4318/status?range=1h"})
    kept = {name: html.unescape(value) for name, value in re.findall(r'name="(\w+)" value="(.*?)"', asked.text)}
    assert asked.status_code == 401 and kept["next"] == "/status?range=1h"
    assert "duration=1h" in server.http.post("/login", data=kept | {"token": "mistyped"}).text
    offers = {name: server.http.post("/login", data=kept | {"token": f"token-of-{name}"}).text for name in USERS}
    assert 'action="/silences"' in offers["raj"] and 'name="reason" value="known"' in offers["raj"]
    assert 'action="/silences"' not in offers["vera"] and "vera is a viewer" in offers["vera"]
    elsewhere = server.http.post("/login", data=kept | {"token": "token-of-raj", "action": "//example.com/silences"})
    assert elsewhere.headers["location"] == "/status?range=1h" and silences(server) == []


def test_a_double_tap_is_one_silence(start):
    server = start()
    for changed in {}, {}, {"duration": "4h"}:
        server.step(1).http.post("/silences", data=SILENCE | changed)
    assert len(silences(server)) == 2


def test_blind_spots_can_be_silenced_by_rule(start):
    server = start()
    for service, rule in ("held", "blind_spot"), ("told", "tool_loop"):
        assert server.http.post("/silences", data=SILENCE | {"service": service, "rule": rule}).status_code == 303
    server.send(*(Story(name, tokens=0).call().finish() for name in ("held", "told") for _ in range(30)))
    sent = str(server.wait(900, every=300).slack.messages)
    assert "told" in sent and "held" not in sent


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"users": USERS | {"eve": USERS["raj"]}}, "users.raj.token and users.eve.token must differ"),
        ({"users": USERS, "ingest_token": "token-of-vera"}, "ingest_token and users.vera.token must differ"),
        ({"users": USERS, "admin_token": "token-of-vera"}, "admin_token and users.vera.token must differ"),
        ({"users": {"eve": {"role": "viewer"}}}, "set LOOPWATCH_USERS__EVE__TOKEN"),
        ({"users": {"eve": {"role": "boss", "token": "t"}}}, "'viewer', 'responder' or 'admin'"),
        ({"users": USERS, "host": "0.0.0.0"}, "needs both"),
    ],
)
def test_bad_users_are_refused_without_showing_a_token(settings, why):
    with pytest.raises(UserError, match=why) as refusal:
        check_access(load_settings(**settings))
    assert "token-of" not in str(refusal.value)


def test_a_token_may_come_from_a_variable_and_users_suffice_beyond_loopback(tmp_path, monkeypatch):
    file = tmp_path / "loopwatch.yaml"
    file.write_text("host: 0.0.0.0\ningest_token: agents\nusers:\n  raj: {role: responder}\n")
    Api(load_settings(file), None)  # a command runs where the variable is not set
    monkeypatch.setenv("LOOPWATCH_USERS__RAJ__TOKEN", "12e45")
    check_access(settings := load_settings(file))
    assert [(each.name, each.role, each.token) for each in settings.people] == [("raj", "responder", "12e45")]
