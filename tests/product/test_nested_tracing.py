"""Real libraries that trace inside the spans which `instrument()` hides from the application."""

import pytest

from tests.support.applications import Outcome
from tests.support.receivers import Receiver
from tests.support.servers import free_port
from tests.support.story import report

FRAMEWORKS = ["pydantic_ai", "langgraph", "openai_agents", "autogen"]
LOOP = [("tool_loop", "no_progress")]
PARENTS = {"in a request": True, "alone": False}
SCRIPT = """
    import socket, subprocess, mcp, openai
    import agents as sdk
    from agents.mcp import MCPServerStdio, MCPServerStreamableHttp
    loopwatch.instrument(service_name="chat")
    sdk.set_trace_processors([])
    command = {"command": sys.executable, "args": ["-m", "tests.support.mcp_shop"], "env": dict(os.environ)}
    address = f"http://127.0.0.1:{PORT}/mcp"

    class OverMcp(agents.Shop):
        def tools(self):
            async def lookup_orders(customer: str, limit: int) -> str:
                '''List a customer's orders.'''
                with tracer.start_as_current_span("decorator", attributes={"gen_ai.tool.name": "lookup_orders"}):
                    async with mcp.Client(address) as client:
                        found = await client.call_tool("lookup_orders", {"customer": customer, "limit": limit})
                return found.content[0].text
            return [lookup_orders]

    class Asking(agents.Shop):
        def tools(self):
            async def lookup_orders(customer: str, limit: int) -> str:
                '''List a customer's orders.'''
                client = openai.AsyncOpenAI(base_url=url("text"), api_key="unused")
                asked = [{"role": "user", "content": "Summarise"}]
                with tracer.start_as_current_span("ask"):
                    await client.chat.completions.create(model=agents.MODEL, messages=asked)
                await client.chat.completions.create(model=agents.MODEL, messages=asked)
                return "none"
            return [lookup_orders]

    def support(scenario, **parts):
        client = openai.AsyncOpenAI(base_url=url(scenario), api_key="unused")
        return sdk.Agent("support", model=sdk.OpenAIResponsesModel(agents.MODEL, client), **parts)

    async def over_mcp():
        slow = {"client_session_timeout_seconds": 60}
        servers = {"stdio": MCPServerStdio(command, **slow), "http": MCPServerStreamableHttp({"url": address}, **slow)}
        for transport, server in servers.items():
            async with server:
                for place, has_parent in PARENTS.items():
                    with recorded(f"{transport} {place}", has_parent):
                        await sdk.Runner.run(support("parallel", mcp_servers=[server]), "Orders?")

    async def resume_twice():
        agent = support("cached_tokens", tools=[sdk.function_tool(Shop().tools()[0], needs_approval=True)])
        saved = (await sdk.Runner.run(agent, "Orders?")).to_state().to_json()
        for name in ("resumed", "resumed again"):
            with recorded(name):
                state = await sdk.RunState.from_json(agent, saved)
                state.approve(state.get_interruptions()[0])
                await sdk.Runner.run(agent, state)

    with subprocess.Popen([sys.executable, *command["args"], str(PORT)], stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", PORT)):
                        break
                time.sleep(0.1)
            asyncio.run(over_mcp())
            for place, has_parent in PARENTS.items():
                for framework in FRAMEWORKS:
                    run(framework, place, has_parent, OverMcp)
            for framework in FRAMEWORKS[:3]:
                run(framework, "asking", False, Asking)
                run(framework, "guarded", has_parent=False, guard=loopwatch.Guard())
            with recorded("paused and resumed twice", has_parent=False):
                asyncio.run(resume_twice())
            os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "event_only"
            run("pydantic_ai", "with logs", has_parent=False)
            del os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"]
            provider.force_flush()
            loopwatch.instrument(content=False)
            for framework in FRAMEWORKS:
                run(framework, "no content", False, OverMcp)
        finally:
            server.terminate()
"""


@pytest.fixture(scope="module")
def outcome(model):
    with Receiver() as receiver:
        return Outcome(f"    PORT, FRAMEWORKS, PARENTS = {free_port(), FRAMEWORKS, PARENTS}{SCRIPT}", model, receiver)


def judged(spans):
    """The model calls and tool calls of each trace that has any, and the alerts."""
    found = report(spans)
    assert found.blind_spots == []
    counts = [(trace.counts.llm_calls, trace.counts.tool_calls) for trace in found.traces]
    return list(filter(any, counts)), [(alert.rule, alert.cause) for alert in found.alerts]


@pytest.mark.slow
@pytest.mark.parametrize("place", PARENTS)
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_healthy_calls_to_a_traced_mcp_server_count_once(outcome, transport, place):
    spans = outcome.spans[f"{transport} {place}"]
    assert sum(span.name == "tools/call lookup_orders" for span in spans) == 3  # the server's
    assert judged(spans) == ([(2, 3)], [])


@pytest.mark.slow
@pytest.mark.parametrize("place", [*PARENTS, "no content"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_loop_over_mcp_is_one_run_and_one_alert(outcome, framework, place):
    spans = outcome.spans[f"{place} {framework}"]
    assert judged(spans) == ([(6, 5)], LOOP)
    mcp_traces = {span.trace_id for span in spans if span.resource["service.name"] == "chat" and "mcp" in span.scope}
    assert mcp_traces == {trace.trace_id for trace in report(spans).traces if trace.turns}


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS[:3])
def test_the_model_calls_that_a_tool_makes_are_part_of_its_run(outcome, framework):
    assert judged(outcome.spans[f"asking {framework}"]) == ([(16, 5)], LOOP)


@pytest.mark.slow
def test_the_applications_exporter_gets_whole_trees_with_one_root_each(outcome):
    for name, spans in outcome.own.items():
        places = {(span["context"]["trace_id"], span["context"]["span_id"]) for span in spans}
        parents = {(span["context"]["trace_id"], span["parent_id"]) for span in spans if span["parent_id"]}
        roots = [span["context"]["trace_id"] for span in spans if not span["parent_id"]]
        assert spans and parents <= places and len(roots) == len(set(roots)), name
    assert outcome.log == []


@pytest.mark.slow
def test_a_span_keeps_the_trace_that_its_log_records_name(outcome):
    name = "with logs pydantic_ai"
    sent = [f"0x{span.trace_id}" for span in outcome.spans[name] if span.name == "query"]
    assert sent == [span["context"]["trace_id"] for span in outcome.own[name]] != []


@pytest.mark.slow
def test_an_approved_call_of_openai_agents_that_is_resumed_twice_is_a_replay(outcome):
    whole = outcome.spans["paused and resumed twice"]
    assert report([span for span in whole if span not in outcome.spans["resumed again"]]).alerts == []
    assert [(alert.rule, alert.cause, alert.count) for alert in report(whole).alerts] == [
        ("duplicate_id", "replayed", 2)
    ]


def test_langchains_cache_answers_for_nothing(model, receiver):
    script = """
    from langchain_core.caches import InMemoryCache
    from langchain_openai import ChatOpenAI
    loopwatch.instrument()
    chat = ChatOpenAI(model=agents.MODEL, base_url=url("healthy"), api_key="unused", cache=InMemoryCache())
    for name in ("first", "again"):
        with recorded(name):
            chat.invoke("Orders?")
    """
    costs = [
        [trace.cost for trace in report(spans).traces] for spans in Outcome(script, model, receiver).spans.values()
    ]
    assert costs == [[pytest.approx(0.00018)], [0]]
