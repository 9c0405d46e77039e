import pytest

from tests.support.recordings import load
from tests.support.story import Story, fired, new_id, report

READ, EMAIL = ("read_file", {"path": "a.py"}, "text"), ("send_email", {"to": "ada"}, "Sent.")


def respond(story, *calls, call_id=None, inside=None):
    """One response with these calls, each a tool, its arguments and its result."""
    ids = [f"call_{new_id()}" if call_id is None else call_id for _ in calls]
    asked = list(zip(ids, calls, strict=True))
    story.think(*({"type": "tool_call", "id": id, "name": call[0], "arguments": call[1]} for id, call in asked))
    for story.call_id, (story.tool, _, result) in asked:
        (inside or Story.execute)(story)
        story.tell(result)
    return story


def differing(tool, *arguments):
    return [(tool, {"prompt": each}, f"answer {'abcdefghijkl'[n]}") for n, each in enumerate(arguments)]


@pytest.mark.parametrize(
    ("name", "cause", "count"),
    [("twin-under-new-id", "every_call_twice", 10), ("fan-out-repeated", "repeated_batch", 24)],
)
def test_reported_cases(name, cause, count):
    assert fired(load(f"field/{name}")) == [("duplicate_call", cause, count)]


def test_nine_copies():
    found = fired(load("field/nine-copies-in-one-response"), rules={"tool_loop": False})
    assert found == [("duplicate_call", "repeated_call", 9)]


@pytest.mark.parametrize("tool_spans", [True, False])
@pytest.mark.parametrize("call_id", [None, "", "call_0"])
def test_a_copy_under_any_id(call_id, tool_spans):
    story = respond(Story(tool_spans=tool_spans), READ, ("get_time", {}, "noon"), READ, call_id=call_id)
    assert fired(story.finish()) == [("duplicate_call", "repeated_call", 2)]


def test_a_twin_write_is_one_alert_whatever_it_returns():
    story = respond(Story(), EMAIL, (*EMAIL[:2], "Sent as number two.")).finish()
    assert fired(story) == [("duplicate_call", "repeated_call", 2)]
    assert "the write send_email" in report(story).alerts[0].summary
    assert fired(story, rules={"duplicate_call": False}) == [("duplicate_write", "model_asked_again", 2)]


def test_one_id_twice_is_only_a_duplicate_id():
    story = respond(Story(), EMAIL, EMAIL, call_id=f"call_{new_id()}").finish()
    assert fired(story) == [("duplicate_id", "model_repeated_id", 2)]


@pytest.mark.parametrize("calls", [differing("delegate", *"abab"), differing("research", *"abcabc")])
def test_a_list_that_is_written_out_again_may_give_other_words(calls):
    assert fired(respond(Story(), *calls).finish()) == [("duplicate_call", "repeated_batch", len(calls))]


HEALTHY = {
    "dice that agree": [("roll_dice", {"sides": 6}, "4")] * 2,
    "images": differing("generate_image", *"abcabc"),
    "images from a write's name": differing("create_image", *"aa"),
    "images that differ in an id": [("generate_image", {"q": "cat"}, {"request_id": new_id(32)}) for _ in "ab"],
    "two tries of each": differing("delegate", *"aabbcc"),
    "some samples agree": [("sample", {"n": 1}, result) for result in ("red", "blue", "red")],
    "key presses": [("browser_press_key", {"key": "Down"}, "ok")] * 2,
    "a look after a change": [READ, ("edit_file", {"path": "b.py"}, "ok"), READ],
    "a poll after a wait": [READ, ("sleep", {"seconds": 5}, "ok"), READ],
    "set back": [("set_mode", {"on": on}, "ok") for on in (1, 0, 1)],
    "made again": [(tool, {"name": "a"}, "ok") for tool in ("create_user", "delete_user", "create_user")],
    "no result seen": [("render", {"page": 1}, None)] * 2,
}


@pytest.mark.parametrize("calls", HEALTHY.values(), ids=HEALTHY)
def test_copies_that_are_meant(calls):
    assert fired(respond(Story(), *calls).finish(), rules={"tool_loop": False}) == []


def test_a_tool_whose_copies_mostly_differ_agrees_by_chance():
    story = Story()
    for n, results in enumerate([("red", "blue"), ("red", "red")]):
        respond(story, *[("spin", {"wheel": n}, result) for result in results])
    assert fired(story.finish()) == []


def test_the_settings_say_how_many_it_takes():
    story = respond(Story(), READ, READ).finish()
    assert fired(story, tools={"read_*": {"rules": {"duplicate_call": {"copies": 3}}}}) == []


def test_the_waste_is_what_the_copies_spent_on_models():
    def with_sub_agent(story):
        inner = Story(at=story.now / 1e9 + 0.02)
        story.execute()
        inner.trace_id, inner.root = story.trace_id, story.spans[-1].span_id
        story.spans += inner.answer().spans

    story = respond(Story(), *differing("delegate", *"abab"), inside=with_sub_agent).finish()
    assert [alert.wasted_usd for alert in report(story).alerts] == [pytest.approx(2 * 0.00018)]
    assert [alert.wasted_usd for alert in report(respond(Story(), READ, READ).finish()).alerts] == [0]


def test_a_server_counts_and_marks_it(start):
    server = start()
    story = respond(Story(), READ, READ).finish()
    [alert] = server.send(story).alerts
    assert 'loopwatch_copied_calls_total{service="shop",tool="read_file"} 1' in server.page("/metrics")
    assert ">duplicate</b>" in server.page(f"/traces/{story.trace_id}")
    assert "parallel tool calls" in server.page(f"/alerts/{alert['id']}")
