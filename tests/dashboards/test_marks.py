"""A page marks what the stored alert says."""

import pytest

from tests.dashboards.test_pages import flat
from tests.support.story import Story, loop


def tool_marks(server, story):
    rows = flat(server.get(f"/api/traces/{story.trace_id}/waterfall")["rows"])
    return [row["mark"] for row in rows if row["kind"] == "tool"]


def test_a_loop_stays_marked_when_its_rule_is_turned_off(start):
    server = start().send(story := loop(4))
    server.restart(rules={"tool_loop": {"enabled": False}})
    assert tool_marks(server, story) == ["loop"] * 4


def test_repeats_that_raised_no_alert_are_not_marked_under_new_settings(start):
    server = start(rules={"tool_loop": {"enabled": False}}).send(story := loop(4))
    server.restart()
    assert tool_marks(server, story) == [""] * 4


def same_call(story, n):
    story.call("search", {"q": "a"})


def cycle(story, n):
    story.call(("search", "find")[n % 2], {"q": "a"})


def same_error(story, n):
    story.call("search", {"q": n}, error="The index is corrupt.")


@pytest.mark.parametrize("step", [same_call, cycle, same_error])
def test_a_loop_is_marked_between_the_ends_that_its_alert_keeps(start, step):
    story = Story(history=4).call("search", {"q": "before"}, "One order.")
    for n in range(110):
        step(story, n)
    server = start().send(story.call("search", {"q": "after"}, "Two orders.").finish())
    [alert] = [alert for alert in server.alerts if alert["rule"] == "tool_loop"]
    assert (alert["count"], len(alert["evidence"]["spans"])) == (110, 100)
    assert tool_marks(server, story) == ["", *["loop"] * 110, ""]


def test_other_calls_among_a_long_loops_repeats_are_not_marked(start):
    story = Story(history=4)
    for n in range(110):
        story.call("search", {"q": "a"}).call("search", {"q": n}, f"Order {n}.")
    assert tool_marks(start().send(story.finish()), story) == ["loop", ""] * 110


def test_many_duplicates_are_marked_and_a_call_that_ran_once_among_them_is_not(start):
    story = Story(history=4)
    for n in range(60):
        story.ask("get", {"n": n}).execute().execute().tell(f"Order {n}.")
        if n == 30:
            story.call("get", {"n": "once"}, "Another order.")
    assert tool_marks(start().send(story.finish()), story) == [*["duplicate"] * 62, "", *["duplicate"] * 58]
