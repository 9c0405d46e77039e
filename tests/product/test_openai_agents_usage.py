"""OpenAI Agents on Chat Completions is billed by the tokens that were served, cached ones included."""

import pytest

from loopwatch_collector.extract.span_facts import content_of
from loopwatch_collector.model.facts import Usage
from tests.support.applications import Outcome
from tests.support.scripted_model import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS

SCRIPT = """
    loopwatch.instrument()
    import agents as sdk, openai
    sdk.set_trace_processors([])

    async def run_agent(is_streamed):
        client = openai.AsyncOpenAI(base_url=url("cached_tokens"), api_key="unused")
        agent = sdk.Agent(
            "support",
            model=sdk.OpenAIChatCompletionsModel(agents.MODEL, client),
            model_settings=sdk.ModelSettings(include_usage=True),
            tools=list(map(sdk.function_tool, Shop().tools())),
        )
        if is_streamed:
            async for _ in sdk.Runner.run_streamed(agent, agents.TASK).stream_events():
                pass
        else:
            await sdk.Runner.run(agent, agents.TASK)

    for name in ("plain", "streamed"):
        with recorded(name):
            asyncio.run(run_agent(name == "streamed"))
"""


@pytest.mark.slow
def test_cached_tokens_are_counted_in_plain_and_streamed_runs(model, receiver):
    outcome = Outcome(SCRIPT, model, receiver)
    for name in ("plain", "streamed"):
        usages = [usage for span in outcome.spans[name] if (usage := getattr(content_of(span), "usage", None))]
        assert usages == [Usage(INPUT_TOKENS, OUTPUT_TOKENS, cache_read=CACHED_TOKENS)] * 2
    assert outcome.log == []
