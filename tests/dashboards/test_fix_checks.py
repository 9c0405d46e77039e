"""A resolved problem's rate before and since."""

import html
from math import comb

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from loopwatch.cli import app
from loopwatch.cli.client import Api
from loopwatch_collector.store.upkeep import DAY
from loopwatch_dashboards.queries.significance import clean_runs_needed
from tests.alerts.rules.test_agent_loop import ANGLES
from tests.dashboards.test_mcp import call, result_of, text_of
from tests.support.recordings import load
from tests.support.story import Story


def runs(server, count, version="", times=1, tool="lookup_orders", ago=0, **options):
    options |= {"service_version": version} if version else {}
    return [Story(at=server.now - ago, **options).call(tool, times=times).finish() for _ in range(count)]


def resolve(server, service="shop"):
    problem_id = server.get("/api/problems", service=service)["problems"][0]["id"]
    server.wait(30).http.post(f"/api/problems/{problem_id}/resolve", json={})
    server.wait(30)
    return problem_id


def check(server, problem_id):
    return server.get(f"/api/problems/{problem_id}")["fix_check"]


def test_only_runs_that_could_have_had_it_are_counted_and_every_interface_says_the_same(start, monkeypatch):
    server = start()
    server.send(*runs(server, 5, "v1.0")).wait(30)
    server.send(*runs(server, 3, "v1.1", times=3), *runs(server, 22, "v1.1"), *runs(server, 4, "v1.1", tool="other"))
    problem_id = server.get("/api/problems")["problems"][0]["id"]
    assert check(server, problem_id) is None and result_of(server, "check_fix", problem_id=problem_id)[0]
    resolve(server)
    server.send(
        *runs(server, 10, "v1.2"),
        *runs(server, 2, "v1.2", tool="other"),
        *runs(server, 2, "v1.2", service="bank"),
        *runs(server, 2, "v1.2", deployment_environment_name="staging"),
        *runs(server, 2, "v1.2", ago=45),
        Story(at=server.now, service_version="v1.2").call("lookup_orders"),
    )
    early = check(server, problem_id)
    assert (early["verdict"], early["more_runs_needed"]) == ("too_few_runs", 32)
    assert early["summary"].endswith("since v1.2, against 12% (3 of 25). It needs about 32 more.")
    assert early["caveats"] == ["Not counted yet: 1 run that may still be going."]

    found = check(server.send(*runs(server, 32, "v1.2")), problem_id)
    summary = "0 of 42 runs that called `lookup_orders` since v1.2, against 12% (3 of 25)."
    assert (found["verdict"], found["summary"]) == ("fixed", summary)
    assert found["before"] == {"affected": 3, "runs": 25, "versions": ["v1.1"]}
    assert "0 of 42 runs that called <code>lookup_orders</code> since v1.2" in server.page(f"/problems/{problem_id}")
    told = call(server, "check_fix", problem_id=problem_id)
    assert (told["verdict"], text_of(told["summary"])) == ("fixed", summary)
    monkeypatch.setattr(Api, "get", lambda _, path: server.get(path))
    assert f"The fix holds: {summary}" in CliRunner().invoke(app, ["problems", "show", problem_id]).output


def test_old_versions_are_counted_apart_and_a_new_one_brings_it_back(start):
    server, new = start(), "<b>2</b>"
    problem_id = resolve(server.send(*runs(server, 2, "1", times=3), *runs(server, 2, "1")))
    same = check(server.send(*runs(server, 3, "1")), problem_id)
    assert same["summary"].startswith("0 of 3 runs that called `lookup_orders` since it was resolved, against 50%")
    assert same["caveats"] == ["No new version has run since: these runs are of 1."]

    found = check(server.send(*runs(server, 20, new), *runs(server, 1, "1", times=3)), problem_id)
    assert (found["verdict"], found["since"]) == ("fixed", {"affected": 0, "runs": 20, "versions": [new]})
    assert "(1), and are counted apart: 1 of 4 runs that called `lookup_orders` had the problem" in found["caveats"][0]
    assert f"since {html.escape(new)}, against" in server.page(f"/problems/{problem_id}")

    back = check(server.send(*runs(server, 1, new, times=3)), problem_id)
    assert (back["verdict"], back["since"]["affected"], back["since"]["runs"]) == ("came_back", 1, 21)
    server.http.post(f"/api/problems/{problem_id}/resolve", json={})
    server.http.post(f"/api/problems/{problem_id}/reopen", json={})
    assert check(server, problem_id) is None


def test_a_loop_that_is_only_reworded_is_not_fixed(start):
    server = start()
    problem_id = resolve(server.send(*runs(server, 3, times=3), *runs(server, 3)))
    reworded = [Story(at=server.now) for _ in range(8)]
    for story in reworded:
        for angle in ANGLES[:6]:
            story.call("lookup_orders", {"query": f"damaged parcel refund {angle}"})
    found = check(server.send(*runs(server, 12), *(story.finish() for story in reworded)), problem_id)
    assert (found["verdict"], found["since"]["affected"]) == ("moved", 0)
    assert found["caveats"] == ["8 runs since raised an alert of the same kind, with another cause."]


def test_quiet_is_no_fix_without_the_tool_with_the_rule_off_or_once_the_earlier_runs_have_expired(start):
    server = start()
    problem_id = resolve(server.send(*runs(server, 3, times=3), *runs(server, 1, tool="other")))
    unused = check(server.send(*runs(server, 20, tool="other")), problem_id)
    assert unused["verdict"] == "tool_not_called"
    assert unused["summary"].startswith("0 of 20 runs since it was resolved called `lookup_orders`, against 75%.")

    failing = Story(at=server.now).call("lookup_orders", error="No such table", times=4).finish()
    moved = check(server.send(*runs(server, 20), failing), problem_id)
    assert moved["caveats"] == ["1 run since raised an alert of the same kind, with another cause."]
    assert moved["verdict"] == "fixed"

    server.restart(rules={"tool_loop": False})
    off = check(server, problem_id)
    assert (off["verdict"], off["caveats"][0]) == ("settings", "Its rule is now off, so no run can have it.")

    server.restart(rules={"tool_loop": {"rounds": 9}}, retention={"facts_days": 1, "content_days": 1})
    expired = check(server.step(DAY - 30), problem_id)
    assert (expired["verdict"], expired["before"]["runs"], expired["since"]["runs"]) == ("no_earlier_runs", 0, 21)
    assert "The settings have changed" in expired["caveats"][1]
    assert expired["caveats"][2] == "Runs from before 2026-12-01 are no longer kept."


def test_a_deploy_that_hides_the_calls_or_their_cost_is_not_called_fixed(start):
    def hidden(story):
        kept = ({key: text for key, text in span.attributes.items() if "messages" not in key} for span in story.spans)
        return [replace(span, attributes=attributes) for span, attributes in zip(story.spans, kept, strict=True)]

    server = start()
    server.send(*runs(server, 3, "1", times=3), *runs(server, 3, "1", service="bank", tokens=10**7))
    looping, costly = resolve(server), resolve(server, "bank")
    server.send(*map(hidden, runs(server, 20, "2", times=3)), *runs(server, 20, "2", service="bank", model="ours"))
    for problem_id, why in (looping, "arguments"), (costly, "no price for ours"):
        found = check(server.wait(60), problem_id)
        assert (found["verdict"], found["since"]["runs"]) == ("blind", 20) and why in found["caveats"][0]


def test_a_problem_that_settings_cleared_is_not_called_fixed(start):
    server = start()
    problem_id = server.send(*runs(server, 3, times=3)).alerts[0]["problem_id"]
    server.restart(services={"shop": {"rules": {"tool_loop": {"repeats": 9}}}})
    while server.alerting.clear_quieted():
        pass
    found = check(server.wait(30).send(*runs(server, 20, times=3)), problem_id)
    assert (found["verdict"], found["since"]["runs"]) == ("settings", 20)
    assert found["caveats"][0].startswith("A change of settings cleared it.")


def test_a_conversation_is_one_run_and_counts_since_only_if_it_began_since_or_brought_the_problem_back(start):
    server = start()
    chats = [Story(at=server.now, conversation=name).call("lookup_orders").finish() for name in "ab"]
    problem_id = resolve(server.send(*chats, *runs(server, 1, times=3)))
    chats.append(Story(at=server.now, conversation="c").call("lookup_orders").finish())
    for chat, times in zip(chats, (1, 3, 1), strict=True):
        chat.new_trace(after=90).user("And the invoice?").call("lookup_orders", {"q": "invoice"}, times=times).finish()
    found = check(server.wait(120).send(*chats), problem_id)
    assert [(found[side]["affected"], found[side]["runs"]) for side in ("before", "since")] == [(1, 2), (1, 2)]


def test_a_service_that_runs_in_the_traces_of_another_is_counted_with_its_own_version(start):
    def behind_a_router(version, times):
        story = Story("router", at=server.now, service_version="9").answer("Over to the shop.")
        story.resource = {"service.name": "shop", "service.version": version}
        return story.user("Find it.").call("lookup_orders", times=times).finish()

    server = start()
    problem_id = resolve(server.send(behind_a_router("1", 3), behind_a_router("1", 1)))
    found = check(server.send(behind_a_router("2", 1), *runs(server, 2, "9", service="router")), problem_id)
    assert found["summary"].startswith("0 of 1 run that called `lookup_orders` since 2, against 50% (1 of 2).")


def test_any_run_could_have_asked_for_a_tool_that_does_not_exist(start):
    server = start()
    problem_id = resolve(server.send(load("recordings/autogen-openinference/unknown_tool_loop")), service="")
    found = check(server, problem_id)
    assert (found["tool"], found["before"]["affected"], found["verdict"]) == (None, 1, "too_few_runs")


def test_a_problem_with_no_run_has_no_rate(start):
    server = start(custom_rules=[{"name": "always", "sql": "SELECT 'shop' AS service"}])
    assert check(server, resolve(server.wait(60)))["verdict"] == "no_rate"


@pytest.mark.parametrize(("affected", "before"), [(1, 7), (3, 25), (48, 400), (2, 1_000_000)])
def test_the_runs_needed_are_the_fewest_that_chance_would_hardly_give(affected, before):
    def chance(clean):
        return comb(before, affected) / comb(before + clean, affected)

    needed = clean_runs_needed(affected, before)
    assert chance(needed) <= 0.050001 and chance(needed - 1) > 0.049999
    assert clean_runs_needed(before, before) == 20
