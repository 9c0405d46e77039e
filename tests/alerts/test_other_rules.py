import pytest
from msgspec.structs import replace

from tests.support.story import NOON, Story, fired, loop, report

HOUR = 3600


def replayed(after, error=None, call_id=None, service="shop"):
    story = Story().ask("refund", {"order": 1}, call_id).execute(error).end().new_trace(after)
    story.resource = {"service.name": service}
    return story.execute().end()


def test_a_call_id_is_remembered_for_a_day():
    assert fired(replayed(23 * HOUR)) == [("duplicate_id", "replayed", 2)]
    assert fired(replayed(25 * HOUR)) == []


@pytest.mark.parametrize(
    "story", [replayed(5, error="timeout"), replayed(5, call_id="call_0"), replayed(5, service="other")]
)
def test_a_retry_a_counted_id_or_another_service_is_no_duplicate(story):
    assert fired(story) == []


@pytest.mark.parametrize("call_id", ["call_0", "refund", ""])
def test_a_counted_id_counts_where_executions_outnumber_requests(call_id):
    story = Story().ask("refund", {"order": 1}, call_id).execute().execute().tell("ok").finish()
    assert fired(story) == [("duplicate_id", "double_executor", 2)]


def test_a_service_that_reuses_ids_proves_nothing_by_them():
    call_id = "call_Jq3fA81xZk0pLm2nQr5sTu7v"
    same = [Story(at=NOON + n * HOUR).call(call_id=call_id).finish() for n in range(2)]
    assert fired(*same) == [("duplicate_id", "replayed", 2)]
    assert fired(*same, Story(at=NOON + 3 * HOUR).call("get", call_id=call_id).finish()) == []


def test_a_replayed_history_is_one_alert_with_its_evidence():
    story, executed = Story(conversation="chat", service_instance_id="a"), []
    for tool in ("get_order", "refund_order", "get_stock"):
        executed.append((story.call(tool).tool, story.call_id))
    story.end().new_trace(60).resource = {"service.name": "shop", "service.instance.id": "b"}
    for story.tool, story.call_id in executed:
        story.execute()
    [alert] = report(story).alerts
    assert (alert.tool, alert.evidence.call_id, len(alert.evidence.spans)) == (*executed[1], 6)
    assert (alert.evidence.conversation, alert.evidence.processes) == ("chat", ("a", "b"))


@pytest.mark.parametrize(
    "story",
    [
        Story().call("send_email", error="timeout").call("send_email"),
        Story().call("send_email").answer().user("Again, please.").call("send_email"),
        Story().call("set_mode", {"on": 1}).call("set_mode", {"on": 0}).call("set_mode", {"on": 1}),
        Story().call("create_user").call("delete_user").call("create_user"),
        Story().call("toggle_data", times=2),
        Story().call("transfer_to_researcher", {}).call("get").call("transfer_to_researcher", {}),
    ],
    ids=["the first failed", "the user asked", "set back", "made again", "toggled", "handed off"],
)
def test_writes_that_are_no_duplicates(story):
    assert fired(story.finish()) == []


@pytest.mark.parametrize(
    "first",
    [
        '{"status": "failed"}',
        '{"errors": ["no"], "data": null}',
        '{"statusCode": 503}',
        '{"result": "Error: timeout"}',
        "HTTP 503",
    ],
)
def test_a_write_whose_result_says_that_it_failed_may_be_tried_again(first):
    assert fired(Story().call("send_email", result=first).call("send_email", result="Sent.").finish()) == []


def test_two_teammates_make_the_same_write():
    one, other = (
        Story(at=NOON + 9 * n, conversation="chat", agent=f"agent-{n}").call("refund").finish() for n in range(2)
    )
    assert fired(one, other) == [("duplicate_write", "model_asked_again", 2)]


def test_a_guardrail_that_opens_each_trace_does_not_part_their_cost():
    story = Story(conversation="chat", model="gpt-4o", tokens=60_000)
    for n in range(4):
        own, story.prompt = story.prompt, []
        story.user(f"Is this safe? {n}").answer("Yes.").prompt = own
        story.call(arguments={"n": n}).end().new_trace(1)
    assert fired(story) == [("cost_per_trace", None, 8)]


def test_the_tokens_of_a_wrapper_count_when_its_attempts_have_none():
    story = Story(tokens=0).think(error="429").answer()
    story.tokens = 1000
    first, second, outer = story.answer().spans
    spans = [
        replace(outer, start=first.start - 1),
        *(replace(each, parent_id=outer.span_id) for each in (first, second)),
    ]
    assert report(spans).traces[0].cost == pytest.approx(0.00018)


def test_cost_adds_up_over_a_split_run_until_the_user_speaks():
    def conversation(user_speaks):
        story = Story(conversation="chat", model="gpt-4o", tokens=100_000)
        for n in range(4):
            story.call(arguments={"n": n}).end().new_trace(1)
            if user_speaks:
                story.user(f"Question {n}")
        return story

    [alert] = report(conversation(user_speaks=False)).alerts
    assert (alert.rule, alert.cost_usd) == ("cost_per_trace", pytest.approx(1.002))
    assert fired(conversation(user_speaks=True)) == []
    assert fired(conversation(user_speaks=False), rules={"cost_per_trace": {"usd": 2}}) == []


def test_a_conversation_whose_prompts_are_unseen_is_cut_at_each_answer():
    story = Story(conversation="chat", model="gpt-4o", tokens=100_000)
    for _ in range(6):
        story.finish().new_trace(1)
    for span in story.spans:
        span.attributes.pop("gen_ai.input.messages", None)
    assert fired(story) == []


def test_answers_one_after_the_other_are_no_duplicate_response():
    assert fired(Story(conversation="chat").finish(), Story(conversation="chat", at=NOON + 5).finish()) == []


def test_another_limit_than_steps_is_no_step_limit():
    assert fired(Story().call().end("UsageLimitExceeded: Exceeded the total_tokens_limit of 100")) == []


def day_of_runs(troubled_before):
    runs = [Story(at=NOON - (n + 1) * 1900, service_version="1.0") for n in range(40)]
    return [story.call(times=3 if n < troubled_before else 1).finish() for n, story in enumerate(runs)]


def spikes(*stories):
    return [alert for alert in report(*stories).alerts if alert.rule == "rate_spike"]


def test_a_rate_spike_names_the_new_version():
    [alert] = spikes(*day_of_runs(1), *(loop(at=NOON + n, service_version="1.1") for n in range(5)))
    assert (alert.version, alert.count) == ("1.1", 5)
    assert "version 1.1 is new" in alert.summary


def test_no_spike_on_few_runs_on_the_usual_share_or_with_no_day_before():
    recent = [loop(at=NOON + n, service_version="1.0") for n in range(5)]
    assert spikes(*day_of_runs(1), *recent[:4]) == spikes(*day_of_runs(20), *recent) == spikes(*recent) == []
    assert "version" not in spikes(*day_of_runs(1), *recent)[0].summary
