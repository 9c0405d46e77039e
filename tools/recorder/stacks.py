"""What gets recorded: each framework, its packages, its settings and its scenarios."""

from dataclasses import dataclass, field, replace

# A recording's name, and the script that the model follows for it.
STEP_LIMIT = {"step_limit": "long_loop"}
LOOP_AND_HEALTHY = {"loop": "loop", "healthy": "healthy"}
EVERY_SCENARIO = LOOP_AND_HEALTHY | {name: name for name in ("parallel", "error_loop", "cached_tokens")} | STEP_LIMIT
# Some frameworks ask for a last answer at the limit. `long_loop` calls a tool even then; `loop` answers, as a
# real model would.
STEP_LIMIT_ANSWERED = {"step_limit_answered": "loop"}

CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
OTEL_PYTHON = ("opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-http")
# Exporters from 0.300 on need Node 22.
OTEL_NODE = (
    "@opentelemetry/api@1",
    "@opentelemetry/exporter-trace-otlp-http@0.223",
    "@opentelemetry/resources@2",
    "@opentelemetry/sdk-trace-node@2",
)


@dataclass(frozen=True)
class Stack:
    """A framework with one telemetry set-up."""

    name: str
    program: str
    # The framework comes first: uv favours earlier packages, and the newest SDK can force a very old framework.
    packages: tuple[str, ...]
    scenarios: dict[str, str]
    env: dict[str, str] = field(default_factory=dict)


STRANDS = Stack("strands", "agents/strands_agent.py", ("strands-agents[openai,otel]",), EVERY_SCENARIO)
AGENT_FRAMEWORK = Stack(
    "agent-framework",
    "agents/microsoft_agent.py",
    # configure_otel_providers() imports LoggingHandler, which SDK 1.46 no longer has.
    ("agent-framework-core", "agent-framework-openai", "opentelemetry-sdk<1.46", *OTEL_PYTHON),
    EVERY_SCENARIO | STEP_LIMIT_ANSWERED,
    {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf", "ENABLE_SENSITIVE_DATA": "true"},
)
ADK = Stack(
    "google-adk",
    "agents/adk_agent.py",
    ("google-adk", "litellm", *OTEL_PYTHON),
    EVERY_SCENARIO | {"error_unhandled": "error_loop"},
    {CAPTURE_CONTENT: "SPAN_ONLY"},
)

STACKS = (
    STRANDS,
    replace(STRANDS, name="strands-experimental", env={"OTEL_SEMCONV_STABILITY_OPT_IN": "gen_ai_latest_experimental"}),
    AGENT_FRAMEWORK,
    replace(
        AGENT_FRAMEWORK,
        name="agent-framework-no-content",
        scenarios=LOOP_AND_HEALTHY | STEP_LIMIT_ANSWERED,
        env={"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"},
    ),
    ADK,
    replace(ADK, name="google-adk-no-content", scenarios=LOOP_AND_HEALTHY, env={}),
    replace(ADK, name="google-adk-events", scenarios=LOOP_AND_HEALTHY, env={CAPTURE_CONTENT: "EVENT_ONLY"}),
    replace(ADK, name="google-adk-legacy", env={"ADK_TELEMETRY_SCHEMA_VERSION_OPT_IN": "1"}),
    Stack(
        "smolagents",
        "agents/smolagents_agent.py",
        ("smolagents[openai]", "openinference-instrumentation-smolagents", *OTEL_PYTHON),
        EVERY_SCENARIO | STEP_LIMIT_ANSWERED,
    ),
    Stack(
        "vercel-ai", "vercel/sdk7.ts", ("ai", "@ai-sdk/openai@>=4", "@ai-sdk/otel", "zod", *OTEL_NODE), EVERY_SCENARIO
    ),
    Stack("vercel-ai-6", "vercel/sdk6.ts", ("ai@6", "@ai-sdk/openai@3", "zod", *OTEL_NODE), EVERY_SCENARIO),
    Stack(
        "langgraph",
        "agents/langgraph_agent.py",
        ("langgraph", "langchain", "langchain-openai", "openinference-instrumentation-langchain", *OTEL_PYTHON),
        STEP_LIMIT,
    ),
    Stack("pydantic-ai", "agents/pydantic_agent.py", ("pydantic-ai-slim[openai]", *OTEL_PYTHON), STEP_LIMIT),
    Stack(
        "openai-agents",
        "agents/openai_agent.py",
        ("openai-agents", "openinference-instrumentation-openai-agents", *OTEL_PYTHON),
        STEP_LIMIT,
    ),
    Stack(
        "autogen",
        "agents/autogen_agent.py",
        ("autogen-agentchat", "autogen-ext[openai]", "openinference-instrumentation-openai", *OTEL_PYTHON),
        STEP_LIMIT | {"step_limit_team": "long_loop"},
    ),
)
