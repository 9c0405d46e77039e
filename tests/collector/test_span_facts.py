import pytest

from loopwatch_collector import internal_errors
from loopwatch_collector.extract import span_facts
from loopwatch_collector.identity.hashing import Hasher
from tests.support.story import Story


@pytest.mark.parametrize("error", [RecursionError, ZeroDivisionError])
def test_a_span_that_cannot_be_read_costs_no_other_its_facts(monkeypatch, error):
    spans = Story().call("first").call("second").call("third").finish().spans
    whole = span_facts.read_content_facts(Hasher(), spans)
    monkeypatch.setattr(span_facts, "SPANS_AT_ONCE", 5)
    digest = span_facts.digest_prompt

    def fail_on_the_second_prompt(hasher, messages):
        if len(messages) == 3:
            raise error
        return digest(hasher, messages)

    monkeypatch.setattr(internal_errors, "raise_errors", False)
    monkeypatch.setattr(span_facts, "digest_prompt", fail_on_the_second_prompt)
    assert [facts.tool.name for facts in whole if facts.tool] == ["first", "second", "third"]
    assert span_facts.read_content_facts(Hasher(), spans) == [*whole[:2], span_facts.NOTHING, *whole[3:]]
