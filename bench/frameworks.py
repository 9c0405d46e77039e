"""One small agent in each framework, which calls a tool through the real OpenAI client.

Run as a program, this is the worker of `agent_cpu`. It imports nothing else from `bench`, so that the Python of another
environment can run it with that environment's Loopwatch.
"""

import asyncio
import os
import random
import sys
import time
from collections.abc import Awaitable, Callable
from functools import cache
from pathlib import Path
from typing import Any

import loopwatch

MODEL = "gpt-4o-mini"
HISTORY_MESSAGES, MESSAGE_LENGTH, RESULT_LENGTH = 40, 10_000, 3000

Tool = Callable[..., Awaitable[Any]]
History = list[tuple[str, str]]  # role and text
Chat = Callable[[History], Awaitable[object]]


def autogen(url: str, tool: Tool) -> Chat:
    from autogen_agentchat.agents import AssistantAgent
    from autogen_agentchat.messages import TextMessage
    from autogen_ext.models.openai import OpenAIChatCompletionClient

    client = OpenAIChatCompletionClient(model=MODEL, base_url=url, api_key="unused")

    def chat(history: History) -> Awaitable[object]:
        agent = AssistantAgent("coder", client, tools=[tool], max_tool_iterations=100)
        return agent.run(task=[TextMessage(source=role, content=text) for role, text in history])

    return chat


def langgraph(url: str, tool: Tool) -> Chat:
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model=MODEL, base_url=url, api_key="unused"), [tool])
    return lambda history: agent.ainvoke({"messages": history})


def openai_agents(url: str, tool: Tool) -> Chat:
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_trace_processors
    from openai import AsyncOpenAI

    set_trace_processors([])  # the default one uploads traces to OpenAI
    model = OpenAIChatCompletionsModel(MODEL, AsyncOpenAI(base_url=url, api_key="unused"))
    agent = Agent("coder", model=model, tools=[function_tool(tool)])
    return lambda history: Runner.run(agent, [{"role": role, "content": text} for role, text in history], max_turns=100)


def pydantic_ai(url: str, tool: Tool) -> Chat:
    from pydantic_ai import Agent
    from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, UserPromptPart
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = Agent(OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=url, api_key="unused")), tools=[tool])

    def chat(history: History) -> Awaitable[object]:
        *earlier, (_, task) = history
        messages = [
            ModelRequest([UserPromptPart(text)]) if role == "user" else ModelResponse([TextPart(text)])
            for role, text in earlier
        ]
        return agent.run(task, message_history=messages)

    return chat


FRAMEWORKS = {"AutoGen": autogen, "LangGraph": langgraph, "OpenAI Agents": openai_agents, "Pydantic AI": pydantic_ai}


@cache
def python_source() -> str:
    return "".join(path.read_text(errors="replace") for path in sorted(Path(os.__file__).parent.glob("*.py")))


def some_text(length: int) -> str:
    start = random.randrange(len(python_source()) - length)
    return python_source()[start : start + length]


async def read_file(path: str) -> str:
    """Read a file."""
    return some_text(RESULT_LENGTH)


async def run_chats(framework: str, model_url: str, endpoint: str = "") -> None:
    """For each line of input, runs one chat with a new history and prints the CPU seconds of all threads."""
    provider: Any = loopwatch.instrument("bench", endpoint=endpoint) if endpoint else None
    chat = FRAMEWORKS[framework](model_url, read_file)
    for seed in sys.stdin:
        random.seed(seed)
        history = [(("user", "assistant")[index % 2], some_text(MESSAGE_LENGTH)) for index in range(HISTORY_MESSAGES)]
        began = time.process_time()
        await chat([*history, ("user", "Go on.")])
        if provider:
            provider.force_flush()
        print(time.process_time() - began, flush=True)


if __name__ == "__main__":
    asyncio.run(run_chats(*sys.argv[1:]))
