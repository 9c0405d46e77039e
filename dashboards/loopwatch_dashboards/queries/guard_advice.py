"""How to guard the service behind an alert, in its own language and framework."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from loopwatch_alerts.model.alert import Alert
from loopwatch_collector.extract.dialects.litellm import PROXY_SCOPE
from loopwatch_collector.model.facts import SpanFacts
from loopwatch_collector.model.run import Run
from loopwatch_collector.runs.languages import NODE, PYTHON, language_of

PYTHON_ENDPOINT = "Call loopwatch.instrument() with LOOPWATCH_ENDPOINT set to this server's HTTP address."
SET_ENDPOINT = "Where the guard runs, set LOOPWATCH_ENDPOINT to this server's HTTP address."


@dataclass(frozen=True)
class GuardAdvice:
    """`add_guard` must make sense without `lines`, since a message has no room for those."""

    add_guard: str
    lines: str
    reach_server: str = PYTHON_ENDPOINT


# By a pattern of the scope that traces the framework.
ADAPTERS = {
    "autogen": GuardAdvice(
        "Build each agent with guarded() from loopwatch.autogen.",
        'from loopwatch.autogen import guarded\n\nagent = AssistantAgent("support", **guarded(model_client, tools))',
    ),
    "langchain|langgraph|langsmith": GuardAdvice(
        "Give the agent the middleware of GraphGuard from loopwatch.langgraph.",
        "from loopwatch.langgraph import GraphGuard\n\n"
        "agent = create_agent(model, tools, middleware=[GraphGuard().middleware()])",
    ),
    "pydantic.ai": GuardAdvice(
        "Give the agent GuardCapability from loopwatch.pydantic_ai.",
        "from loopwatch.pydantic_ai import GuardCapability\n\n"
        "agent = Agent(model, tools=tools, capabilities=[GuardCapability()])",
    ),
    "openai.agents": GuardAdvice(
        "Wrap the agent in guarded() from loopwatch.openai_agents.",
        "from loopwatch.openai_agents import guarded\n\nresult = await Runner.run(guarded(agent), task)",
    ),
}
OTHER_PYTHON = GuardAdvice(
    "Call loopwatch.instrument(guard=True) before the agent starts.",
    "import loopwatch\n\nloopwatch.instrument(guard=True)",
)
TYPESCRIPT = GuardAdvice(
    "With Loopwatch's TypeScript package, call instrument() and wrap the model in guardMiddleware(). "
    "A model that is not the Vercel AI SDK's can be stopped only behind a LiteLLM proxy.",
    'import { wrapLanguageModel } from "ai";\nimport { guardMiddleware, instrument } from "loopwatch";\n\n'
    "instrument();\nconst guardedModel = wrapLanguageModel({ model, middleware: guardMiddleware() });",
    SET_ENDPOINT,
)
PROXY = GuardAdvice(
    "Send its model calls through a LiteLLM proxy that has the callback loopwatch.litellm.proxy_handler.",
    "# In the LiteLLM proxy's config.yaml\nlitellm_settings: { callbacks: loopwatch.litellm.proxy_handler }",
    SET_ENDPOINT,
)


def advice_for(alert: Alert, runs: Sequence[Run]) -> GuardAdvice:
    """Goes by the alert's own service, since its trace may pass through others."""
    traces = (trace for run in runs for trace in run.traces)
    return advice_for_spans(
        [span for trace in traces for span in trace.spans.values() if span.service == alert.service]
    )


def advice_for_spans(spans: Sequence[SpanFacts]) -> GuardAdvice:
    calls = [span for span in spans if span.model or span.tool or span.agent] or spans
    languages = set(map(language_of, calls))
    if languages - {PYTHON, NODE} or any(map(_is_from_proxy, spans)):
        return PROXY
    if NODE in languages:
        return TYPESCRIPT
    scopes = " ".join({span.scope for span in calls})
    return next((advice for pattern, advice in ADAPTERS.items() if re.search(pattern, scopes)), OTHER_PYTHON)


def _is_from_proxy(span: SpanFacts) -> bool:
    """LiteLLM's own callback has one scope in an agent and in a proxy, but only a proxy answers requests."""
    return span.scope == PROXY_SCOPE or (span.scope == "litellm" and span.is_server)
