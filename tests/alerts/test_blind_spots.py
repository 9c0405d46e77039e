"""A service is called seen only on evidence, and a blind spot goes once it is fixed."""

import pytest
from msgspec.structs import replace

from loopwatch_collector.extract.no_content import facts_attribute, without_content
from loopwatch_collector.extract.span_facts import read_facts
from loopwatch_collector.identity.hashing import Hasher
from loopwatch_collector.identity.sealing import Seal
from loopwatch_collector.model.facts import ContentFacts
from tests.support.story import Story, report, spans_of

ALL_CLEAR = "can all be seen"
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o-mini", "gen_ai.usage.output_tokens": 5}
ASKS = '[{"role": "assistant", "parts": [{"type": "tool_call", "name": "search", "arguments": {"q": 1}}]}]'
PACKAGE = "openinference-instrumentation-openai"


def only(attributes):
    return Story().span("work", attributes).end()


def clean(runs, **options):
    return spans_of(*(Story(**options).call().finish() for _ in range(runs)))


def kinds(server):
    return [spot["kind"] for spot in server.get("/api/blind-spots")["blind_spots"]]


@pytest.mark.parametrize(
    ("story", "kind"),
    [
        (only(CHAT | {"gen_ai.response.finish_reasons": ["tool_calls"]}), "arguments_unseen"),
        (only(CHAT), "outputs_unseen"),
        (only(CHAT | {"gen_ai.output.messages": ASKS}), "prompts_unseen"),
        (only({"http.request.method": "GET", "url.path": "/health"}), "no_calls"),
        (only({"url.full": "https://api.openai.com/v1/chat/completions?x=1"}), "only_http_spans"),
        (only({"acme.usage.prompt_tokens": 10}), "unread_model_spans"),
        (only({"langfuse.observation.type": "generation"}), "unread_model_spans"),
        (only({"acme.tool_name": "search"}), "unread_tool_spans"),
        (Story().answer().span("other", {"acme.input_tokens": 10}).finish(), "unread_model_spans"),
        (Story(tool_spans=False, parent=False).call(call_id="call_0").finish(), "turns_not_joined"),
    ],
)
def test_what_is_not_understood_is_named_with_and_without_content(story, kind):
    facts = read_facts(Hasher(), story.spans)
    bare = [without_content(*each, Seal("key")) for each in zip(story.spans, facts, strict=True)]
    assert [spot.kind for spot in report(story).blind_spots] == [kind]
    assert report(bare).blind_spots == report(story).blind_spots


def test_spans_that_only_accompany_understood_calls_are_no_blind_spot():
    story = Story().call().finish()
    chat, tool = story.spans[:2]
    wrapper = replace(chat, span_id="a" * 16, attributes={"acme.input_tokens": 10})
    approval = replace(tool, span_id="b" * 16, attributes={"tool_name": "search"})
    request = only({"url.full": "https://api.openai.com/v1/chat/completions"})
    assert report(story, [wrapper, approval], request).blind_spots == []


def test_a_slow_first_tool_is_no_blind_spot():
    assert report(Story().span("chat", CHAT | {"llm.finish_reason": "tool_use"})).blind_spots == []


def test_the_overview_gives_the_all_clear_only_on_evidence(start):
    server = start().send(only({"url.path": "/health"})).wait(30, every=10)
    assert (kinds(server), server.titles) == (["no_calls"], [])
    assert ALL_CLEAR not in server.page("/") and "Nothing needs you" not in server.page("/")
    server.send(Story().think(error="401").end())
    assert kinds(server) == [] and ALL_CLEAR not in server.page("/")
    assert f"{ALL_CLEAR} in shop." in server.send(clean(1)).page("/")


@pytest.mark.parametrize("restarts", [False, True])
def test_a_fixed_blind_spot_goes_and_is_told_again_when_it_comes_back(start, restarts):
    server = start().send(clean(1, tokens=0)).wait(30, every=10)
    assert kinds(server.send(clean(2), clean(5, deployment_environment="staging"))) == ["no_usage"]
    assert kinds(server.send(clean(1))) == []
    if restarts:
        server.restart()
    server.send(clean(1, tokens=0)).wait(600, every=200)
    assert (kinds(server), server.titles) == (["no_usage"], ["Blind spot in shop"] * 2)
    assert len(server.send(clean(1, tokens=0)).wait(600, every=200).titles) == 2


def test_a_blind_spot_of_some_runs_outlasts_its_usual_gap(start):
    server = start()
    for _ in range(3):
        server.send(clean(1, model="acme-7b")).send(clean(5))
    assert kinds(server) == ["no_price"]
    assert kinds(server.send(clean(5))) == []


def test_runs_without_tools_do_not_show_that_arguments_can_be_seen(start):
    server = start().send(only(CHAT | {"gen_ai.response.finish_reasons": ["tool_calls"]}))
    assert kinds(server.send(*(Story().finish() for _ in range(4)))) == ["arguments_unseen"]
    assert kinds(server.send(clean(3))) == []


def test_a_missing_instrumentor_is_named_until_its_spans_come(start):
    notice = only(facts_attribute(ContentFacts(uninstrumented=(PACKAGE, "x; echo y"))))
    server = start().send(notice).send(clean(3)).wait(30, every=10)
    [spot] = server.get("/api/blind-spots")["blind_spots"]
    assert spot["fix"].endswith(f"pip install {PACKAGE}") and server.titles == ["Blind spot in shop"]
    assert kinds(server.send([replace(span, scope=PACKAGE.replace("-", ".")) for span in clean(3)])) == []
