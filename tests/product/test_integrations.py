"""What `instrument()` turns on, with real frameworks. Importing them is slow, so each process tries several things."""

import pytest

from loopwatch_collector.extract.span_facts import read_facts
from loopwatch_collector.extract.tool_definitions import read_definitions
from loopwatch_collector.identity.hashing import Hasher
from tests.support.applications import Outcome
from tests.support.interpreters import PRELUDE
from tests.support.receivers import Receiver
from tests.support.servers import eventually, python
from tests.support.story import report

LOOPED = (6, [("tool_loop", "no_progress")])  # model calls, and alerts
FRAMEWORKS = ["openai_by_hand", "langgraph", "pydantic_ai", "openai_agents"]
IDENTIFIED = [*FRAMEWORKS, "autogen"]


def test_a_hand_written_loop_alerts_with_the_readmes_lines_and_a_second_exporter_sees_nothing(server, model):
    script = f"""
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(SimpleSpanProcessor(own := InMemorySpanExporter()))
    import asyncio, openai
    from tests.support import agents

    import loopwatch
    loopwatch.instrument(service_name="by-hand")

    asyncio.run(agents.openai_by_hand({model.url("loop")!r}, agents.Shop()))
    assert not own.get_finished_spans()
    """
    assert python("-c", PRELUDE + script, LOOPWATCH_ENDPOINT=server.url).stderr == ""
    [alert] = eventually(lambda: [each for each in server.alerts(service="by-hand") if each["count"] >= 4])
    assert (alert["rule"], alert["cause"]) == ("tool_loop", "no_progress")
    assert "ada@example.com" in server.http.get(alert["url"]).text


@pytest.fixture(scope="module")
def every_library(model):
    script = f"""
    loopwatch.instrument()
    assert not {{"openai", "langchain_core", "agents", "pydantic_ai", "openinference"}} & set(sys.modules)
    import agents as sdk, pydantic_ai
    class Uploader(sdk.TracingProcessor):
        traces = []
        on_trace_start = traces.append
        on_trace_end = on_span_start = on_span_end = shutdown = force_flush = lambda *_: None
    sdk.set_trace_processors([Uploader()])
    for framework in {FRAMEWORKS}:
        run(framework)
    assert len(Uploader.traces) == 1
    run("autogen"); run("autogen", "streaming", stream=True); run("langgraph", "streaming", stream=True)
    sdk.set_tracing_disabled(True); run("openai_agents", "untraced"); sdk.set_tracing_disabled(False)
    for framework in {FRAMEWORKS[1:]}:
        run(framework, "guarded", has_parent=False, guard=loopwatch.Guard())

    def identified(name):
        for framework in {IDENTIFIED}:
            with loopwatch.identify(user="ana", conversation=f"chat {{framework}}", tenant="acme"):
                run(framework, name, has_parent=False)
    identified("identified")
    with recorded("grouped", has_parent=False), sdk.trace("support", group_id="chat_123"):
        asyncio.run(agents.openai_agents(url("loop"), Shop()))
    with recorded("user in metadata", has_parent=False):
        from langchain_core.runnables import RunnableLambda
        async def graph(_):
            return await agents.langgraph(url("loop"), Shop())
        asyncio.run(RunnableLambda(graph).ainvoke(None, {{"metadata": {{"user_id": "bo"}}}}))
    with recorded("named request"):
        trace.get_current_span().set_attributes({{"session.id": "chat_7", "user.id": "cy"}})
        asyncio.run(agents.openai_by_hand(url("loop"), Shop()))

    from openinference.instrumentation.langchain import LangChainInstrumentor
    from openinference.instrumentation.openai import OpenAIInstrumentor
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor
    assert not OpenAIInstrumentor().is_instrumented_by_opentelemetry
    OpenAIInstrumentor().instrument()
    run("openai_by_hand", "own")
    for framework in {FRAMEWORKS[1:]}:
        run(framework, "own client under", has_parent=False)
    OpenAIInstrumentor().uninstrument()
    for framework in {FRAMEWORKS[1:]}:
        agents.turn_on_tracing(framework, ())
        run(framework, "own")
    LangChainInstrumentor().uninstrument(); OpenAIAgentsInstrumentor().uninstrument()
    pydantic_ai.Agent.instrument_all(False)

    loopwatch.instrument().force_flush()
    loopwatch.instrument(content=False)
    for framework in {FRAMEWORKS}:
        run(framework, "no content")
    identified("identified, no content")
    """
    with Receiver() as receiver:
        return Outcome(script, model, receiver)


@pytest.mark.slow
def test_every_loop_is_caught_and_counted_once_whoever_traces_it(every_library):
    names = [name for name in every_library.spans if not name.startswith("guarded")]
    assert [(name, every_library.judged(name)) for name in names] == [(name, LOOPED) for name in names]
    assert (len(names), every_library.log, every_library.missing()) == (32, [], [])
    for name in ("autogen", "streaming autogen"):
        assert not any("openinference" in span.scope for span in every_library.spans[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FRAMEWORKS, "streaming langgraph", "untraced openai_agents"])
def test_the_content_reaches_loopwatch_and_the_applications_spans_are_as_before(every_library, name):
    *queries, request = every_library.own[name]
    assert [(each["name"], each["parent_id"]) for each in queries] == [("query", request["context"]["span_id"])] * 5
    assert request["attributes"] == {"looked": True}
    assert every_library.model_spans(name) == 6 and "confidential orders" in str(every_library.spans[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", [f"own {framework}" for framework in FRAMEWORKS])
def test_an_instrumentor_that_the_application_turns_on_later_reaches_its_exporter(every_library, name):
    assert len(every_library.own[name]) == len(every_library.spans[name])
    assert every_library.model_spans(name) == 6 and "confidential" in str(every_library.own[name])


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_with_content_off_no_text_leaves(every_library, framework):
    sent = str(every_library.spans[f"no content {framework}"])
    assert "lookup_orders" in sent and not any(text in sent for text in ("confidential", "example.com", "customer"))


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS[1:])
def test_the_guards_marks_find_a_run_that_has_no_span_above_it(every_library, framework):
    traces = report(every_library.spans[f"guarded {framework}"]).as_json()["traces"]
    assert [(each["llm_calls"], each["prevented_calls"]) for each in traces if each["llm_calls"]] == [(4, 2)]


@pytest.mark.slow
def test_a_missing_instrumentor_is_named_once_and_only_for_a_library_that_the_application_calls(model, receiver):
    script = """
    sys.modules["openinference.instrumentation.openai"] = sys.modules["openinference.instrumentation.langchain"] = None
    loopwatch.instrument()
    run("autogen"); run("langgraph"); run("langgraph", stream=True)
    print("now by hand", file=sys.stderr)
    run("openai_by_hand"); run("openai_by_hand")
    """
    outcome = Outcome(script, model, receiver)
    packages = ["openinference-instrumentation-langchain", "openinference-instrumentation-openai"]
    assert [line.rpartition("pip install ")[2] for line in outcome.log] == [packages[0], "now by hand", packages[1]]
    assert outcome.missing() == packages


@pytest.mark.slow
def test_nothing_is_turned_on_for_an_unknown_address_past_a_filter_or_against_the_setting(model, receiver):
    unknown = {"LOOPWATCH_ENDPOINT": "", "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.address}
    filtered = f"""
    class Filter(SimpleSpanProcessor):
        def on_end(self, span):
            super().on_end(span)
    provider.add_span_processor(Filter(OTLPSpanExporter("{receiver.address}/v1/traces")))"""
    for set_up, variables, advice in (
        ("", unknown, ["set LOOPWATCH_ENDPOINT"]),
        (filtered, {}, ["Turn on an instrumentor yourself"]),
        ("", {"LOOPWATCH_INTEGRATIONS": "false"}, []),
    ):
        script = f"    import openai; loopwatch.instrument(){set_up}\n    run('openai_by_hand')"
        outcome = Outcome(script, model, receiver, **variables)
        assert {span.name for span in outcome.all_spans} == {"request", "query"}
        assert len(outcome.log) == len(advice) and all(text in outcome.log[0] for text in advice)


def test_autogens_model_calls_list_their_tools(every_library):
    listed = {span.attributes.get("gen_ai.tool.definitions") for span in every_library.spans["autogen"]} - {None}
    assert [tool.name for tool in read_definitions(list(listed))] == ["lookup_orders"]


def owners_of_model_calls(spans):
    return {(facts.user, facts.conversation) for facts in read_facts(Hasher(), spans) if facts.model}


@pytest.mark.parametrize("name", ["identified", "identified, no content"])
@pytest.mark.parametrize("framework", IDENTIFIED)
def test_identify_names_every_span_in_any_framework(every_library, name, framework):
    spans = every_library.spans[f"{name} {framework}"]
    owners = {(facts.user, facts.conversation) for facts in read_facts(Hasher(), spans)}
    assert owners == {("ana", f"chat {framework}")} and every_library.judged(f"{name} {framework}") == LOOPED
    assert {span.attributes.get("tenant") for span in spans} == {"acme" if name == "identified" else None}


@pytest.mark.parametrize(
    ("name", "owner"),
    [("grouped", ("", "chat_123")), ("user in metadata", ("bo", "")), ("named request", ("cy", "chat_7"))],
)
def test_each_model_call_has_the_ids_that_the_application_gave_its_framework(every_library, name, owner):
    assert owners_of_model_calls(every_library.spans[name]) == {owner}
