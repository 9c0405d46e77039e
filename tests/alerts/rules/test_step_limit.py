from tests.support.story import Story, fired, report


def test_another_limit_than_steps_is_no_step_limit():
    assert fired(Story().call().end("UsageLimitExceeded: Exceeded the total_tokens_limit of 100")) == []


def test_a_reported_limit_names_the_last_tool_and_the_model_calls():
    [alert] = report(Story().call("search").call("get_order").end("GraphRecursionError")).alerts
    assert (alert.rule, alert.tool, alert.count) == ("step_limit", "get_order", 2)
