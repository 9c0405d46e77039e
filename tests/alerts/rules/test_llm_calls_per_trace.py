from tests.support.story import Story, fired


def run_of(model_calls):
    story = Story(history=3)
    for n in range(model_calls - 1):
        story.call(arguments={"n": n})
    return story.finish()


def test_it_fires_at_its_limit_and_not_before():
    assert fired(run_of(99)) == []
    assert fired(run_of(100)) == [("llm_calls_per_trace", None, 100)]


def test_a_service_can_have_its_own_limit():
    rules = {"rules": {"llm_calls_per_trace": {"calls": 4}}}
    assert fired(run_of(4), services={"shop": rules}) == [("llm_calls_per_trace", None, 4)]
    assert fired(run_of(4), services={"other": rules}) == []
