"""An action from an old page or message leaves other people's later work standing."""

import re

import pytest

from loopwatch_dashboards.actions.problems import act_on_problem
from loopwatch_dashboards.queries.errors import Outdated
from tests.dashboards.test_one_state import on_alert, state, with_alerts
from tests.dashboards.test_problems import act, history, problems
from tests.support.story import loop


def test_an_action_is_refused_only_where_it_would_overwrite_something(start):
    server = start().send(loop())
    [problem], site = problems(server), server.http.app.state.site

    def by(verb, who, seen=None, note=""):
        return act_on_problem(site, problem["id"], verb, who, note, seen).state

    by("note", "bob", note="Looking")
    assert by("acknowledge", "ann", seen=0) == by("acknowledge", "bob", seen=0) == "acknowledged"
    with pytest.raises(Outdated, match="ann acknowledged it"):
        by("reopen", "bob", seen=1)
    assert by("resolve", "bob", seen=0) == by("resolve", "ann", seen=0) == "resolved"
    with pytest.raises(Outdated, match="bob resolved it"):
        by("acknowledge", "ann", seen=0)
    server.wait(5).send(loop(at=server.now, service_version="2.1"))
    with pytest.raises(Outdated, match=r"came back in 2\.1"):
        by("resolve", "ann", seen=2)
    assert by("note", "ann", seen=0, note="Fixed?") == "open"
    assert [action for action, _ in history(server, problem)] == [
        "noted",
        "acknowledged",
        "resolved",
        "regressed",
        "noted",
    ]


def hidden_fields(server, path):
    return dict(reversed(re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', server.page(path))))


def test_undo_all_leaves_what_was_acknowledged_after_the_page(start):
    server = start()
    with_alerts(server, "abc")
    on_alert(server, "a", "acknowledge")
    form = hidden_fields(server, "/alerts")
    on_alert(server, "b", "acknowledge", "A colleague's")
    answer = server.http.post("/alerts/unacknowledge", data=form)
    assert state(server) == ("open", "ac")
    assert "Left alone: 1 alert" in server.page(answer.headers["location"])


@pytest.mark.slow
def test_an_alerts_old_page_neither_replaces_nor_undoes_a_later_acknowledgement(start):
    server = start()
    problem = with_alerts(server, "a")
    form = hidden_fields(server, "/alerts/a")
    act(server, problem, "acknowledge", "A colleague's")
    for verb in "note", "acknowledge":
        assert server.http.post(f"/alerts/a/{verb}", data=form | {"note": f"To {verb}"}).status_code == 303
    refusal = server.http.post("/alerts/a/unacknowledge", data=form | {"note": "<b>Typed</b>"})
    assert refusal.status_code == 409 and "the admin acknowledged it" in refusal.text
    assert "&lt;b&gt;Typed" in refusal.text
    alert = server.get("/api/alerts/a")
    assert alert["acknowledgement"]["note"] == "A colleague's"
    assert [each["action"] for each in alert["history"]] == ["noted", "noted"]
    assert server.http.post(f"/api/problems/{problem['id']}/reopen", json={"seen": 0}).status_code == 409


@pytest.mark.slow
def test_undoing_a_resolution_brings_back_the_acknowledgement_before_it(start):
    server = start()
    act(server, problem := with_alerts(server, "a"), "acknowledge", "Mine")
    answer = server.http.post(f"/problems/{problem['id']}/resolve", data=hidden_fields(server, "/problems"))
    server.http.post(f"/problems/{problem['id']}/undo", data=hidden_fields(server, answer.headers["location"]))
    assert state(server) == ("acknowledged", "") and problems(server)[0]["acknowledgement"]["note"] == "Mine"
