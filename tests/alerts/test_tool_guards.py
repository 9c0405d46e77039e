"""A guard around tools alone sees no model call, so it can do less than an adapter."""

from loopwatch_collector.extract.dialects.common import GUARDED_RUN, STOPPED
from tests.alerts.test_stopping import with_guarded_tools
from tests.support.story import Story, fired


def test_no_pause_is_offered(start):
    server = start().send(with_guarded_tools(Story(), 1).finish())
    assert 'action="/pause"' not in server.page("/?service=shop")
    story = Story()
    story.about[GUARDED_RUN] = "b"
    assert 'action="/pause"' in server.send(story.call().finish()).page("/?service=shop")


def test_the_calls_that_it_refuses_after_a_stop_are_no_loop():
    def failing(story):
        for order in range(6):
            story.ask("get", {"order": order}).execute("Stopped by Loopwatch", **{GUARDED_RUN: "a"}).tell("Stopped")
        return story

    assert fired(failing(Story().span("guard told the run to stop", {STOPPED: "stop", GUARDED_RUN: "a"}))) == []
    assert [rule for rule, _, _ in fired(failing(Story()))] == ["tool_loop"]
