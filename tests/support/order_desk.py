"""An application as its user would write it, and two releases of it. The second puts the time in the system prompt.

As a program: python -m tests.support.order_desk FRAMEWORK MODEL_ADDRESS SERVICE:PROVIDER:CONTENT ...
"""

import multiprocessing
import os
import sys
from datetime import UTC, datetime
from importlib import import_module

import loopwatch

POLICY = "\n".join(f"Rule {number}: answer in the customer's language, and promise no date." for number in range(600))
MODELS = {"openai": "gpt-4.1", "anthropic": "claude-sonnet-4-5"}
RUNS = 20


def lookup_order(number: int) -> str:
    """Find one order."""
    return f"Order {number} has left the warehouse."


def export_orders(number: int) -> str:
    """List all orders of one month."""
    return "\n".join(f"Month {number}, order {row}: one lamp, paid and delivered." for row in range(5000))


def pydantic_ai(provider, url, system_prompt):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if provider == "openai":
        model, settings = OpenAIChatModel(MODELS[provider], provider=OpenAIProvider(url, "unused")), None
    else:
        model = AnthropicModel(MODELS[provider], provider=AnthropicProvider(base_url=url, api_key="unused"))
        settings = {"anthropic_cache_messages": True, "max_tokens": 1000}
    tools = [lookup_order, export_orders]
    return Agent(model, name="desk", instructions=system_prompt, tools=tools, model_settings=settings).run_sync


def langgraph(provider, url, system_prompt):
    from langchain.agents import create_agent
    from langchain.agents.middleware import dynamic_prompt
    from langchain_anthropic import ChatAnthropic
    from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI if provider == "openai" else ChatAnthropic
    middleware = [dynamic_prompt(lambda request: system_prompt())]
    middleware += [AnthropicPromptCachingMiddleware()] if provider == "anthropic" else []
    model = chat(model=MODELS[provider], base_url=url, api_key="unused", max_tokens=1000)
    agent = create_agent(model, [lookup_order, export_orders], middleware=middleware, name="desk")
    return lambda question: agent.invoke({"messages": [("user", question)]})


FRAMEWORKS = {
    "pydantic_ai": (pydantic_ai, ["pydantic_ai.models.anthropic", "pydantic_ai.models.openai"]),
    "langgraph": (langgraph, ["langchain.agents", "langchain_anthropic", "langchain_openai"]),
}


def with_the_time():
    return f"The time is {datetime.now(UTC).isoformat()}.\n{POLICY}"


def release(make_agent, address, service, provider, content, version):
    os.environ["OTEL_RESOURCE_ATTRIBUTES"] = f"service.version={version}"
    tracing = loopwatch.instrument(service_name=service, content=content == "on")
    ask = make_agent(provider, f"{address}/{service}/v1", (lambda: POLICY) if version == "1.0" else with_the_time)
    for customer in range(RUNS):
        ask(f"I am customer {customer}. Look up 1 orders with lookup_order.")
    if version == "1.0":
        ask("Look up 2 orders with export_orders.")
    tracing.shutdown()


def main(framework, address, *services):
    make_agent, modules = FRAMEWORKS[framework]
    for module in modules:  # once for all releases, since this takes longer than their runs
        import_module(module)
    for service in services:
        for version in ("1.0", "1.1"):
            arguments = make_agent, address, *service.split(":"), version
            process = multiprocessing.get_context("fork").Process(target=release, args=arguments)
            process.start()
            process.join()
            assert process.exitcode == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
