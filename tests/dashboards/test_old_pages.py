"""An action from an old page or message leaves other people's later work standing."""

import pytest

from loopwatch_dashboards.actions.problems import act_on_problem
from loopwatch_dashboards.queries.errors import Outdated
from tests.dashboards.test_problems import history, problems
from tests.support.story import loop


def test_an_action_is_refused_only_where_it_would_overwrite_something(start):
    server = start().send(loop())
    [problem], site = problems(server), server.http.app.state.site

    def act(verb, who, seen=None, note=""):
        return act_on_problem(site, problem["id"], verb, who, note, seen).state

    act("note", "bob", note="Looking")
    assert act("acknowledge", "ann", seen=0) == act("acknowledge", "bob", seen=0) == "acknowledged"
    with pytest.raises(Outdated, match="ann acknowledged it"):
        act("reopen", "bob", seen=1)
    assert act("resolve", "bob", seen=0) == act("resolve", "ann", seen=0) == "resolved"
    with pytest.raises(Outdated, match="bob resolved it"):
        act("acknowledge", "ann", seen=0)
    server.wait(5).send(loop(at=server.now, service_version="2.1"))
    with pytest.raises(Outdated, match=r"came back in 2\.1"):
        act("resolve", "ann", seen=2)
    assert act("note", "ann", seen=0, note="Fixed?") == "open"
    assert [action for action, _ in history(server, problem)] == [
        "noted",
        "acknowledged",
        "resolved",
        "regressed",
        "noted",
    ]
