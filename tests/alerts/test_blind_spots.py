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


@pytest.mark.slow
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
        server.send(clean(1, tokens=0)).send(clean(5))
    assert kinds(server) == ["no_usage"]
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


def test_a_missing_price_is_named_until_that_model_has_one(start):
    server = start().send(clean(1, model="acme-7b")).send(clean(10))
    assert kinds(server) == ["no_price"] and ALL_CLEAR not in server.page("/")
    server.restart(prices={"other": {"input": 1, "output": 4}})
    assert kinds(server) == ["no_price"]
    server.restart(prices={"acme-7b": {"input": 1, "output": 4}})
    assert kinds(server) == []


def changed(spans, **fields):
    return [replace(span, **fields) for span in spans_of(spans)]


def runs_of(make):
    return spans_of(*(make() for _ in range(3)))


def using(tool, arguments=None):
    call = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
    return Story().answer().span(tool, call | ({"gen_ai.tool.call.arguments": arguments} if arguments else {})).end()


def long_run():
    return Story().call("a").call("b").call("c").finish()


CAUSES = {  # a run that shows it, runs that couldn't have, and runs with it fixed
    "no_usage": lambda: (clean(1, model="gpt-4o", tokens=0), clean(3), clean(3, model="gpt-4o")),
    "outputs_unseen": lambda: (only(CHAT), clean(3, model="gpt-4o"), clean(3)),
    "prompts_unseen": lambda: (only(CHAT | {"gen_ai.output.messages": ASKS}), clean(3, model="gpt-4o"), clean(3)),
    "arguments_unseen": lambda: (using("upload"), clean(3), runs_of(lambda: using("upload", '{"a": 1}'))),
    "no_model_spans": lambda: (using("upload", "{}").spans[1:], clean(3), runs_of(lambda: using("upload", "{}"))),
    "attributes_dropped": lambda: (changed(long_run(), dropped_attributes=9), clean(3), runs_of(long_run)),
    "unread_model_spans": lambda: (
        changed(only({"acme.usage.prompt_tokens": 10}), scope="acme"),
        clean(3),
        changed(clean(3), scope="acme"),
    ),
}


@pytest.mark.parametrize("kind", CAUSES)
def test_a_blind_spot_goes_only_when_what_showed_it_is_fixed(start, kind):
    blind, unrelated, fixed = CAUSES[kind]()
    server = start().send(blind)
    assert kinds(server.send(unrelated)) == [kind]
    assert kinds(server.send(fixed)) == []


def called_by_shop(inner):
    """The spans of `inner` lie inside a tool call of a healthy run."""
    outer = Story().call("ask_billing")
    tool, steps = outer.spans[-1], spans_of(inner)
    for index, span in enumerate(steps):
        start, end = (
            (tool.start + 2 * index + 2, tool.start + 2 * index + 3)
            if span.parent_id
            else (tool.start + 1, tool.end - 1)
        )
        resource = {"service.name": "billing"}
        parent = span.parent_id or tool.span_id
        outer.spans.append(
            replace(span, trace_id=tool.trace_id, parent_id=parent, start=start, end=end, resource=resource)
        )
    return outer.finish()


def hidden_loop(*, tool_spans):
    story = Story(agent="billing")
    for _ in range(4):
        story.span("chat", CHAT | {"gen_ai.response.finish_reasons": ["tool_calls"]})
        if tool_spans:
            story.span("search", {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "search"})
    return story.end()


@pytest.mark.parametrize(
    ("inner", "kind"),
    [
        (hidden_loop(tool_spans=True), "arguments_unseen"),
        (hidden_loop(tool_spans=False), "arguments_unseen"),
        (only(CHAT), "outputs_unseen"),
        (only(CHAT | {"gen_ai.output.messages": ASKS}), "prompts_unseen"),
        (Story(agent="billing", tokens=0).finish(), "no_usage"),
        (Story(agent="billing", model="acme-7b").finish(), "no_price"),
        (using("search", '{"q": 1}').spans[1:], "no_model_spans"),
        (only({"acme.usage.prompt_tokens": 10}), "unread_model_spans"),
        (Story(agent="billing").answer().span("work", {"acme.tool_name": "search"}).end(), "unread_tool_spans"),
    ],
)
def test_a_blind_spot_inside_a_callers_trace_is_the_called_services_own(start, inner, kind):
    story = called_by_shop(inner)
    assert [(spot.service, spot.kind) for spot in report(story).blind_spots] == [("billing", kind)]
    server = start().send(story).send(clean(5)).wait(30, every=10)
    assert [(each["service"], each["kind"]) for each in server.get("/api/blind-spots")["blind_spots"]] == [
        ("billing", kind)
    ]
    assert server.get("/api/overview")["seen_services"] == ["shop"]
    assert server.titles == ([] if kind == "outputs_unseen" else ["Blind spot in billing"])


def test_a_called_service_is_seen_once_its_own_runs_are_clean(start):
    server = start().send(called_by_shop(hidden_loop(tool_spans=True)))
    server.send(runs_of(lambda: called_by_shop(Story(agent="billing").call().finish())))
    assert (kinds(server), server.get("/api/overview")["seen_services"]) == ([], ["billing", "shop"])


def test_a_tool_server_and_a_model_gateway_are_no_blind_spots():
    for elsewhere in "execute_tool search", "chat":
        spans = Story().call().finish().spans
        moved = [replace(s, resource={"service.name": "other"}) if s.name == elsewhere else s for s in spans]
        assert report(moved).blind_spots == []


def test_a_called_services_instrumentor_does_not_stand_for_its_callers(start):
    server = start().send(only(facts_attribute(ContentFacts(uninstrumented=(PACKAGE,)))))
    server.send(runs_of(lambda: called_by_shop(changed(Story(agent="billing").finish(), scope=PACKAGE))))
    assert kinds(server) == ["uninstrumented"]
