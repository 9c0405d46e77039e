"""What an application hides from any instrumentor doesn't leave in the spans that Loopwatch itself adds."""

import pytest

from tests.support.applications import Outcome
from tests.support.receivers import Receiver

FRAMEWORKS = ["autogen", "openai_by_hand", "langgraph", "pydantic_ai", "openai_agents"]
LOOPED = (6, [("tool_loop", "no_progress")])
CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
HIDING = [
    "TRACELOOP_TRACE_CONTENT=false",
    f"{CAPTURE}=NO_CONTENT",
    f"{CAPTURE}=false",
    "OPENINFERENCE_HIDE_INPUT_TEXT=True",
    "LANGSMITH_HIDE_OUTPUTS=true",
]
SHOWING = ["TRACELOOP_TRACE_CONTENT=true", f"{CAPTURE}=span_only", "OPENINFERENCE_HIDE_EMBEDDINGS_VECTORS=true"]
HIDE_FROM_OPENAI = """
    from openinference.instrumentation import TraceConfig
    from openinference.instrumentation.openai import OpenAIInstrumentor
    OpenAIInstrumentor().instrument(config=TraceConfig(hide_inputs=True, hide_outputs=True))
"""


def has_text(spans):
    return any(text in str(spans) for text in ("confidential", "example.com"))


@pytest.fixture(scope="module")
def by_variables(model):
    script = f"""
    loopwatch.instrument()
    import agents as sdk
    sdk.set_trace_processors([])
    for framework in {FRAMEWORKS}:
        run(framework)
    from autogen_agentchat.teams import RoundRobinGroupChat
    with recorded("team"):
        team = RoundRobinGroupChat([agents.autogen_agent(url("loop"), Shop())], max_turns=1)
        asyncio.run(team.run(task=agents.TASK))
    class Asking(Shop):
        def tools(self):
            async def lookup_orders(customer: str, limit: int) -> str:
                tracer.start_span("own model call", attributes={{"gen_ai.request.model": agents.MODEL}}).end()
                return "none"
            return [lookup_orders]
    run("pydantic_ai", "asking", shop=Asking)
    provider.force_flush()
    del os.environ["OPENINFERENCE_HIDE_INPUTS"], os.environ["OPENINFERENCE_HIDE_OUTPUTS"]
    for setting in {HIDING + SHOWING}:
        name, _, os.environ[name] = setting.partition("=")
        run("autogen", setting)
        provider.force_flush()
        del os.environ[name]
    """
    with Receiver() as receiver:
        return Outcome(script, model, receiver, OPENINFERENCE_HIDE_INPUTS="true", OPENINFERENCE_HIDE_OUTPUTS="true")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FRAMEWORKS, "team", *(f"{setting} autogen" for setting in HIDING)])
def test_no_text_leaves_and_the_loop_is_still_caught(by_variables, name):
    assert not has_text(by_variables.spans[name])
    assert by_variables.judged(name) == LOOPED


def test_the_applications_own_model_span_inherits_no_arguments_from_the_tool_around_it(by_variables):
    spans = by_variables.spans["asking pydantic_ai"]
    assert "own model call" in str(spans) and not has_text(spans)


@pytest.mark.parametrize("setting", SHOWING)
def test_a_setting_that_hides_no_text_leaves_the_pages_theirs(by_variables, setting):
    assert has_text(by_variables.spans[f"{setting} autogen"])


@pytest.mark.slow
@pytest.mark.parametrize("set_up", ["{hide}    loopwatch.instrument()", "    loopwatch.instrument(){hide}"])
def test_a_trace_config_counts_whenever_it_was_made(model, receiver, set_up):
    script = set_up.format(hide=HIDE_FROM_OPENAI) + "\n    run('autogen'); run('pydantic_ai')"
    outcome = Outcome(script, model, receiver)
    assert not has_text(outcome.all_spans)
    assert outcome.judged("autogen") == outcome.judged("pydantic_ai") == LOOPED
