import pytest
from msgspec.structs import replace

from tests.support.recordings import load
from tests.support.story import NOON, Story, fired, report

HOUR = 3600


def replayed(after, error=None, call_id=None, service="shop"):
    story = Story().ask("refund", {"order": 1}, call_id).execute(error).end().new_trace(after)
    story.resource = {"service.name": service}
    return story.execute().end()


def test_a_call_id_is_remembered_for_a_day():
    assert fired(replayed(23 * HOUR)) == [("duplicate_id", "replayed", 2)]
    assert fired(replayed(25 * HOUR)) == []


@pytest.mark.parametrize(
    "story", [replayed(5, error="503 Service Unavailable"), replayed(5, call_id="call_0"), replayed(5, service="other")]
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


def test_an_interview_through_interrupts():
    assert fired(load("field/langgraph-interview")) == []


RESULT = {"gen_ai.tool.call.result": "Refunded."}
PAUSES = {
    "pydantic-ai": {"pydantic_ai.tool.deferral.name": "ApprovalRequired"},
    "gcp.vertex.agent": {"gen_ai.tool.call.result": '{"status": "Manager approval is required."}'},
    "strands.telemetry.tracer": {},
    "another framework": {},
}


@pytest.mark.parametrize("after", [5, 2 * HOUR])
@pytest.mark.parametrize("scope", PAUSES)
def test_a_paused_call_ran_once_unless_it_is_resumed_twice(scope, after):
    def judged():
        return fired([replace(span, scope=scope) for span in story.spans])

    story = Story().ask("refund", {"order": 1})
    for _ in range(2):
        story.execute(**PAUSES[scope]).end().new_trace(after)
    story.execute(**RESULT).tell("Refunded.").finish()
    assert judged() == []
    if after < 1800:  # a pause that has no mark shows only within its run
        traces = report([replace(span, scope=scope) for span in story.spans]).traces
        assert sum(trace.counts.tool_calls for trace in traces) == 1
    story.new_trace(after).execute(**RESULT).end()
    assert judged() == [("duplicate_id", "replayed", 2)]


def test_a_tool_that_returns_nothing_was_not_paused_once_the_model_has_gone_on():
    story = Story().call("refund").finish().new_trace(5).execute().end()
    assert fired([replace(span, scope="strands") for span in story.spans]) == [("duplicate_id", "replayed", 2)]


@pytest.mark.parametrize(("framework", "cause"), [("pydantic-ai", "replayed"), ("openai-agents", "double_executor")])
def test_recorded_approvals_that_are_resumed_once_and_twice(framework, cause):
    assert fired(load(f"paused/{framework}-once")) == []
    assert fired(load(f"paused/{framework}-twice")) == [("duplicate_id", cause, 2)]
