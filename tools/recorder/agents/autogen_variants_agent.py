"""AutoGen alone or in a team, streamed or not, with or without a parent span, as the scenario's name says."""

from contextlib import nullcontext

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.conditions import TextMentionTermination
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core import CancellationToken
from autogen_core.models import ChatCompletionClient
from autogen_ext.models.cache import ChatCompletionCache
from autogen_ext.models.openai import OpenAIChatCompletionClient
from installed_instrumentors import turn_on_installed_instrumentors
from opentelemetry import trace
from scenario import AGENT_NAME, CLAUDE_MODEL, INSTRUCTIONS, MODEL, SCENARIO, STACK, STEP_LIMIT, TASK, TOOLS, play

HAS_PARENT = not SCENARIO.endswith(("no_parent", "on_messages", "team"))


def model_client() -> ChatCompletionClient:
    if STACK.endswith("anthropic"):
        # Only this stack installs the Anthropic client.
        from autogen_ext.models.anthropic import AnthropicChatCompletionClient

        abilities = {"vision": False, "function_calling": True, "json_output": False, "structured_output": False}
        return AnthropicChatCompletionClient(model=CLAUDE_MODEL, model_info={"family": "unknown", **abilities})
    options = {"stream_options": {"include_usage": True}} if SCENARIO == "loop_stream_usage" else {}
    return OpenAIChatCompletionClient(model=MODEL, **options)


async def handle_request(client: ChatCompletionClient) -> str:
    agent = AssistantAgent(
        AGENT_NAME,
        client,
        system_message=INSTRUCTIONS,
        tools=TOOLS,
        model_client_stream="stream" in SCENARIO,
        max_tool_iterations=1 if "team_turns" in SCENARIO else STEP_LIMIT,
    )
    if SCENARIO == "loop_on_messages":
        response = await agent.on_messages([TextMessage(content=TASK, source="user")], CancellationToken())
        return response.chat_message.to_text()
    team = (
        RoundRobinGroupChat([agent], termination_condition=TextMentionTermination("Done."))
        if "team" in SCENARIO
        else None
    )
    result = await (team or agent).run(task=TASK)
    return result.messages[-1].to_text()


async def run_agent() -> object:
    client = ChatCompletionCache(model_client()) if SCENARIO == "replay_cached" else model_client()
    tracer = trace.get_tracer("example-app")
    for _ in range(2 if SCENARIO.startswith("replay") else 1):
        with tracer.start_as_current_span("handle_request") if HAS_PARENT else nullcontext():
            answer = await handle_request(client)
    return answer


play(turn_on_installed_instrumentors, run_agent)
