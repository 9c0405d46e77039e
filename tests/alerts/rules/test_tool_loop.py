"""Each pattern of the rule at its threshold and just short of it, and what must stay silent."""

import random
import sys

import pytest
from msgspec.structs import replace

from loopwatch.config.settings import Settings
from loopwatch_alerts.rules import tool_loop
from loopwatch_alerts.rules.rule import Context
from loopwatch_collector.extract.span_facts import read_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.runs.assembly import gather, runs_of
from tests.support.story import NOON, SECOND, Story, fired, loop, report

PENDING = '{"status": "pending"}'


def story_of(times, step, **options):
    story = Story(**options)
    for n in range(times):
        step(story, n)
    return story.finish()


def failing(story, n):
    story.call(f"get_{n}", {"n": n}, error=f"cannot open {'abcdefg'[n]}")


def pause(story, seconds):
    story.now += int(seconds * SECOND)
    return story


def slow(story, seconds, *call):
    story.call(*call)
    story.spans[-1] = replace(story.spans[-1], end=pause(story, seconds).now)


PATTERNS = {
    "in a row": (3, "no_progress", lambda s, n: s.call()),
    "a write whatever its results": (3, "repeated_write", lambda s, n: s.call("create_ticket", result=f"Ticket {n}")),
    "a cycle of two": (6, "no_progress", lambda s, n: s.call(f"get_{n % 2}")),
    "a cycle of five": (15, "no_progress", lambda s, n: s.call(f"get_{n % 5}")),
    "between other reads": (5, "no_progress", lambda s, n: s.call().call("get", {"n": n})),
    "one error": (4, "repeated_error", lambda s, n: s.call(arguments={"n": n}, error="down").call("get", {"n": n})),
    "one error across user messages": (
        4,
        "repeated_error",
        lambda s, n: s.call(error="down").answer().user(f"And {n}?"),
    ),
    "only failures": (5, "repeated_error", failing),
    "a command with a description that is worded anew": (
        3,
        "no_progress",
        lambda s, n: s.call("bash", {"command": "ls", "description": f"List the files, try {'abc'[n]}"}, "main.py"),
    ),
    "a command with a remark under any name": (
        3,
        "no_progress",
        lambda s, n: s.call("sh", {"cmd": "git log -n 1", "motivo": f"Ver el estado {'abc'[n]}"}, "Fix the totals"),
    ),
    "an error that may pass, and never does": (4, "repeated_error", lambda s, n: s.call(error="503")),
    "polling with a pause": (20, "no_progress", lambda s, n: s.call().call("pause", {"seconds": n}, "ok")),
    "typing nothing": (20, "no_progress", lambda s, n: s.call("send_keys", {"pane": 1, "keys": ""}, "")),
    "a call that blocks": (20, "no_progress", lambda s, n: slow(s, 30, "read_terminal", {}, "No output.")),
    "a back-off after an error": (20, "repeated_error", lambda s, n: pause(s, 3).call(error="HTTP 429")),
    "a slow search": (3, "no_progress", lambda s, n: slow(s, 30, "search", {"query": "late parcels"}, "No results.")),
    "a slow agent": (3, "no_progress", lambda s, n: pause(s, 60).call()),
    "never runs": (
        3,
        "invalid_call",
        lambda s, n: s.ask("find", '{"q":').tell("Error: not JSON").call("get", {"n": n}),
    ),
    "futile retries": (3, "hidden_retry", lambda s, n: (s if n else s.ask("get", {})).execute("404 Not Found")),
    "pages that have wrapped round": (
        20,
        "no_progress",
        lambda s, n: [s.call(result=f"Page {page}") for page in (range(7) if n == 0 else [(n - 1) % 7])],
    ),
    "polling": (20, "no_progress", lambda s, n: s.call(result=PENDING)),
    "polling with a sleep": (20, "no_progress", lambda s, n: s.call().call("sleep", {"s": n}, "ok")),
    "unstable": (3, "unstable_result", lambda s, n: s.call(result=f'{{"hits": [], "took_ms": {n}}}')),
    "result not in the prompt": (3, "result_not_in_prompt", lambda s, n: s.ask("get", {}).execute().prompt.pop()),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_fires_at_its_threshold_and_not_before(pattern):
    threshold, cause, step = PATTERNS[pattern]
    rules = {"duplicate_write": False, "agent_loop": False}
    assert fired(story_of(threshold - 1, step), rules=rules) == []
    assert fired(story_of(threshold, step), rules=rules) == [("tool_loop", cause, threshold)]


HONEST = {
    "the same tool with other arguments": lambda s, n: s.call(arguments={"n": n}),
    "edit and test": lambda s, n: s.call("edit_file", {"line": n}, "ok").call("run_tests", {}, f"{n % 3} failed"),
    "a screenshot after each step": lambda s, n: s.call("click", {"x": n}, "ok").call("screenshot", {}, f"screen {n}"),
    "a user who asks again": lambda s, n: s.call().answer().end().new_trace(3).user("And now?"),
    "paging": lambda s, n: s.call(result=f"Page {n}"),
    "a job that reports progress": lambda s, n: s.call("get_job", result={"status": "running", "percent": n}),
    "a red check between fixes through a shell": lambda s, n: s.call("sh", {"command": f"patch {n}"}, "").call(
        "sh", {"command": "make test"}, error="1 failed: test_total"
    ),
    "a key and a screen that changes": lambda s, n: s.call("press_key", {}, "ok").call("screenshot", {}, f"row {n}"),
    "scrolling, with the page in a message that is replaced": lambda s, n: [
        s.user(f"Visible: posts {n}0 to {n}9").call("scroll", {}, "Done."),
        s.prompt.pop(-3),
    ],
    "searches with no match": lambda s, n: s.call("sh", {"command": f"rg name{n}"}, error="Exit code 1"),
    "a key and a screenshot that is not recorded": lambda s, n: s.call("press_key", {"key": "Down"}, "ok").call(
        "screenshot", {}, [{"type": "text", "text": "Taken."}, {"type": "image", "data": "<omitted>"}]
    ),
    "a success between failures": lambda s, n: s.call(arguments={"n": n}, error="down" if n % 4 else None),
    "a passing error retried": lambda s, n: s.ask("get", {"n": n}).execute("503").execute("503").execute().tell("ok"),
    "polls of different jobs": lambda s, n: s.call("get_job", {"job": n // 4}, PENDING).call("sleep", {"s": 5}, "ok"),
    "edits with Anthropic's tool": lambda s, n: s.call("str_replace_based_edit_tool", {"n": n}).call("run_tests"),
    "polls with a shell's sleep": lambda s, n: s.call(arguments={"job": n // 9}, result=f"{n}%").call(
        "bash", {"run": "sleep 30"}
    ),
    "five 503s that pass": lambda s, n: s.call(arguments={"n": n}, error="503", times=5 * (n < 9)).call(
        arguments={"n": n}
    ),
    "commands that exit with 1 and useful output": lambda s, n: s.call(
        "run", {"target": n}, error=f"Command failed with exit code 1: test_{n} expected {n + 1}"
    ),
    "failing commands whose status isn't told": lambda s, n: s.call(
        "bash", {"command": f"pytest t{n}.py"}, error=f"FAILED t{n}.py::test_total"
    ),
    "ids that all get one 404": lambda s, n: (
        s.call("get_order", {"id": n}, error="404 Not Found" if n % 15 else None) if n < 20 else None
    ),
    "messages under the name of a remark": lambda s, n: (
        s.call("escalate", {"team": "a", "reason": f"{'abcd'[n]} b c"}) if n < 4 else None
    ),
    "a passing DNS fault": lambda s, n: [
        s.ask("get", {"n": n}),
        *(s.execute("getaddrinfo ENOTFOUND") for _ in "abc"),
        s.execute().tell("ok"),
    ],
    "reading about errors": lambda s, n: s.call(arguments={"n": n}, result=f"Error handling, part {n}"),
    "reading records of errors": lambda s, n: s.call(arguments={"n": n}, result={"id": n, "error": "disk full"}),
    "redacted arguments": lambda s, n: s.call(arguments={"q": "[REDACTED]"}),
}


@pytest.mark.parametrize("work", HONEST)
def test_honest_work_is_silent(work):
    assert fired(story_of(30, HONEST[work])) == []


@pytest.mark.parametrize(
    "step",
    [
        lambda s, n: s.call().answer("Still looking.").user("Continue."),
        lambda s, n: s.call().user("Think step by step."),
        lambda s, n: s.call().answer(f"Not yet, {n}.").end().new_trace(0.2).user("Continue."),
        lambda s, n: s.call().answer(f"Not yet, {n}.").end().new_trace(0.2).user("Are you done? If not, go on."),
    ],
)
def test_a_message_that_a_program_sends_again_starts_no_new_task(step):
    assert [rule for rule, _, _ in fired(story_of(6, step, conversation="job"))] == ["tool_loop"]


@pytest.mark.parametrize(
    ("text", "sleeps"),
    [
        ("how to sleep 8 hours", False),
        ("sleep 8 hours or 7?", False),
        ("sleep 8", True),
        ("cd app && sleep 2m; curl localhost", True),
        ("time.sleep(5)", True),
    ],
)
def test_only_a_command_is_taken_for_a_sleep(text, sleeps):
    assert bool(fired(Story().call(arguments={"q": text}, times=15))) != sleeps


def test_the_same_command_that_only_exits_with_1_is_still_a_loop():
    assert fired(Story().call("sh", {"command": "rg x"}, error="Exit code 1", times=3)) == [
        ("tool_loop", "repeated_error", 3)
    ]


def test_polls_with_a_back_off_that_grows_count_against_patience():
    def poll(story, n):
        pause(story, min(2**n / 2, 60)).call()

    assert [fired(story_of(times, poll)) for times in (21, 22)] == [[], [("tool_loop", "no_progress", 20)]]


def test_a_few_different_ids_that_are_not_found_are_answers():
    assert fired(story_of(9, lambda s, n: s.call("pedido", {"id": n}, error=f"Order {n} not found"))) == []


def test_a_write_that_goes_through_after_three_503s_is_no_loop():
    assert fired(Story().call("create_ticket", error="503", times=3).call("create_ticket").finish()) == []


def test_three_tries_of_a_passing_error_are_no_loop_even_if_the_agent_gives_up():
    assert fired(Story().call(error="503 Service Unavailable", times=3).finish()) == []


@pytest.mark.parametrize("question", ["Where is my order?", "Has it moved?"])
def test_a_person_who_asks_the_same_again_after_an_answer_starts_a_new_task(question):
    story = story_of(6, lambda s, n: s.call().answer("Not yet.").end().new_trace(0.01).user(question), conversation="c")
    assert fired(story) == []


def test_a_program_that_sends_the_task_again_and_again_is_found_in_the_end():
    story = story_of(
        14, lambda s, n: s.call().answer(f"Not {n}.").end().new_trace().user("Where is my order?"), conversation="c"
    )
    assert [rule for rule, _, _ in fired(story)] == ["tool_loop"]


def test_paging_that_stalls_is_a_loop():
    assert fired(story_of(6, lambda s, n: s.call(result=f"Page {min(n, 3)}"))) == [("tool_loop", "no_progress", 3)]


def test_results_that_cannot_be_seen_give_an_unknown_cause():
    story = Story()
    story.tool = "search"
    for n in range(3):
        story.call_id = str(n)
        story.execute(**{"gen_ai.tool.call.arguments": "{}"})
    assert fired(story) == [("tool_loop", "unknown", 3)]


@pytest.mark.parametrize("call_id", [None, "call_0"])
def test_calls_are_not_in_a_row_across_missing_spans(call_id):
    story = story_of(3, lambda s, n: s.call(call_id=call_id).call("edit_file", {"line": n}, "ok", call_id=call_id))
    assert fired([span for index, span in enumerate(story.spans) if index % 4 < 2]) == []


def test_a_result_given_as_user_text_is_no_user_message():
    def step(story, n):
        story.ask("search", {}).execute().user(f"Observation {n}: nothing")

    assert fired(story_of(3, step)) == [("tool_loop", "unknown", 3)]


def test_two_agents_of_one_name_loop_side_by_side():
    one, other = Story().user("First task."), Story().user("Second task.")
    other.trace_id, other.root, other.now = one.trace_id, one.root, one.now + 10**8
    assert (
        fired(one.call(times=3).answer(), other.call("get", times=3).finish()) == [("tool_loop", "no_progress", 3)] * 2
    )


@pytest.mark.parametrize("call_id", [None, "call_0"])
@pytest.mark.parametrize("inside_the_tool", [True, False])
def test_a_model_call_aside_hides_no_loop(call_id, inside_the_tool):
    story = Story()
    for n in range(4):
        own = story.call(call_id=call_id).prompt
        story.prompt = []
        story.user(f"Is this safe? {n}").answer("Yes.").prompt = own
        if inside_the_tool:
            story.spans[-1] = replace(story.spans[-1], parent_id=story.spans[-2].span_id)
    assert fired(story.finish()) == [("tool_loop", "no_progress", 4)]


@pytest.mark.parametrize("call_id", [None, "call_0"])
@pytest.mark.parametrize(("times", "alerts"), [(1, 0), (6, 1)])
def test_workers_of_one_name_and_task_that_start_one_after_another(call_id, times, alerts):
    workers = [Story(at=NOON + 0.7 * n).call(call_id=call_id, times=times).finish() for n in range(3)]
    spans = [replace(span, trace_id=workers[0].trace_id) for worker in workers for span in worker.spans]
    assert fired(spans) == [("tool_loop", "no_progress", 3 * times)] * alerts


@pytest.mark.parametrize("place", ["first", "last"])
def test_a_user_text_that_is_rendered_anew_each_turn_is_no_new_message(place):
    story = Story()
    for n in range(4):
        note = {"role": "user", "parts": [{"type": "text", "content": f"It is 10:0{n}."}]}
        story.prompt = [note, *story.prompt[1:]] if place == "first" else [*story.prompt, note]
        story.call()
        if place == "last":
            story.prompt.remove(note)
    assert [count for _, _, count in fired(story)] == [4]


@pytest.mark.parametrize(
    ("texts", "alerts"), [(["And Monday?", "And Friday?", "And then?"], 0), (["Step 1", "Step 2", "Step 3"], 1)]
)
def test_text_in_the_message_of_the_results(texts, alerts):
    story = Story()
    for text in texts:
        story.call().prompt[-1]["role"] = "user"
        story.prompt[-1]["parts"].append({"type": "text", "content": text})
    assert len(fired(story.call().finish())) == alerts


def test_a_sliding_window_under_counted_ids_still_shows_its_results():
    def windowed(result):
        story = Story()
        for _ in range(8):
            story.call(result=result, call_id="call_0").prompt[1:-2] = []
        return story.finish()

    assert fired(windowed(PENDING)) == []
    assert fired(windowed("Nothing.")) == [("tool_loop", "no_progress", 8)]


def test_ids_made_of_a_long_name_join_no_runs():
    name = "getCustomerOrderHistory"
    stories = [
        Story(at=NOON + n / 3).user(f"I am user {n}").call(name, call_id=f"functions.{name}:0", times=4)
        for n in range(2)
    ]
    assert [len(alert.trace_ids) for alert in report(*stories).alerts] == [1, 1]


def test_a_result_with_nan_costs_no_model_call():
    [alert] = report(Story().call(result={"mean": float("nan")}, times=3).finish()).alerts
    assert (alert.cause, alert.cost_usd) == ("no_progress", pytest.approx(4 * 0.00018))


def test_futile_retries_may_follow_a_passing_error():
    story = Story().ask("get", {}).execute("timeout")
    for _ in range(3):
        story.execute("HTTP 404: product unavailable")
    assert fired(story) == [("tool_loop", "hidden_retry", 4)]


def test_a_loop_split_over_traces_is_one_alert_with_the_whole_cost():
    story = Story()
    for _ in range(4):
        story.call().end().new_trace(after=2)
    [alert] = report(story.finish()).alerts
    assert (alert.count, len(alert.trace_ids)) == (4, 4)
    assert (alert.cost_usd, alert.wasted_usd) == pytest.approx((5 * 0.00018, 3 * 0.00018))


def test_a_long_silence_parts_a_conversation_into_runs():
    story = Story(conversation="chat")
    for _ in range(3):
        story.call().end().new_trace(after=3600)
    assert fired(story) == []


def test_an_unpriced_loop_has_an_unknown_cost():
    [alert] = report(loop(model="acme-7b")).alerts
    assert (alert.cost_usd, alert.wasted_usd) == (None, None)


def test_a_loop_under_parents_that_are_never_exported_is_caught():
    spans = [
        replace(span, parent_id=f"{index // 2 + 1:016x}") for index, span in enumerate(Story().call(times=3).spans)
    ]
    assert [count for _, _, count in fired(spans)] == [3]


@pytest.mark.parametrize(
    ("settings", "fires"),
    [
        ({"rules": {"tool_loop": {"repeats": 4}}}, False),
        ({"rules": {"tool_loop": False}}, False),
        ({"tools": {"search": {"ignore": True}}}, False),
        ({"tools": {"sea*": {"polls": True}}}, False),
        ({"tools": {"other": {"ignore": True}}}, True),
        ({"services": {"shop": {"ignore": True}}}, False),
        ({"services": {"other": {"rules": {"tool_loop": False}}}}, True),
        ({"rules": {"tool_loop": False}, "services": {"shop": {"rules": {"tool_loop": True}}}}, True),
        ({"tools": {"search": {"polls": True}}, "services": {"shop": {"tools": {"search": {"polls": False}}}}}, True),
    ],
)
def test_settings_by_service_and_tool(settings, fires):
    assert bool(fired(loop(), **settings)) == fires


def test_fields_can_be_left_out_of_the_comparison():
    story = story_of(3, lambda s, n: s.call(arguments={"q": "order", "nonce": n}))
    assert fired(story) == fired(story, tools={"search": {"ignore_arguments": ["q"]}}) == []
    assert fired(story, tools={"search": {"ignore_arguments": ["nonce"]}}) == [("tool_loop", "no_progress", 3)]


def nearly_healthy_story(chance):
    """Different calls that succeed, and up to two kinds of fault."""
    faults = chance.sample(
        ["repeat", "nonce", "failure", "retry", "unseen", "waiting", "never runs"], chance.randrange(3)
    )
    tools = chance.sample(["search", "get_job", "send_email", "sleep"], chance.randint(1, 2))
    story = Story(history=4)
    for n in range(chance.randint(2, 9)):
        fault, tool = chance.choice([*faults, *faults, None]), chance.choice(tools)
        odd = {"repeat": {"q": 0}, "nonce": {"q": 0, "nonce": n}, "unseen": {"q": "[REDACTED]"}}
        story.ask(tool, odd.get(fault, {"q": n + 1}))
        if fault == "retry":
            story.execute("404 Not Found").execute("404 Not Found")
        if fault != "never runs":
            story.execute("down" if fault == "failure" else None)
        story.tell({"failure": "down", "never runs": "Error: no such tool", "waiting": PENDING}.get(fault, "Nothing."))
    return story.finish()


def test_the_shortcut_past_healthy_runs_changes_no_finding():
    chance, skipped, looping = random.Random(12), 0, 0
    lowest = dict.fromkeys(tool_loop.ToolLoopSettings.model_fields.keys() - {"enabled", "severity", "stop"}, 2)
    for _ in range(400):
        tools = {"*": chance.choice([{}, {}, {"polls": True}, {"writes": True}, {"ignore_arguments": ["nonce"]}])}
        settings = Settings.model_validate({"rules": {"tool_loop": chance.choice([{}, lowest])}, "tools": tools})
        context = Context(settings.policy())
        facts = read_facts(Hasher(None), nearly_healthy_story(chance).spans)
        for run in runs_of(gather(facts), settings.price_list()):
            the_long_way = list(tool_loop.loops_in(run, context))
            assert list(tool_loop.judge([run], context)) == the_long_way
            skipped += not tool_loop.may_hold_a_loop(run, context)
            looping += bool(the_long_way)
    assert skipped > 100 and looping > 40


def lines_run(work):
    """Unlike seconds, the same on every machine."""
    count = 0

    def tracer(frame, event, argument):
        nonlocal count
        count += 1
        return tracer

    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        work()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("shape", ["in a row", "a cycle of five", "between other reads", "one error", "polling"])
def test_the_work_grows_linearly_with_the_calls(shape):
    def work(calls):
        story = Story(history=3)
        for n in range(calls):
            PATTERNS[shape][2](story, n)
        report(story.spans[:4])
        return lines_run(lambda: report(story))

    assert work(600) < 4.2 * work(150)


@pytest.mark.parametrize(("does_new_work", "rules"), [(True, set()), (False, {"agent_loop"})])
def test_hand_offs_are_a_loop_only_without_new_work_between_them(does_new_work, rules):
    def round_trip(story, n):
        story.call("transfer_to_worker", {}, "Transferred.")
        if does_new_work:
            story.call("read", {"page": n}, f"Page {n} is about {'abcdefg'[n]}.")
        story.call("transfer_to_planner", {}, "Transferred.")

    assert {alert.rule for alert in report(story_of(7, round_trip).spans).alerts} == rules
