"""What gets recorded: each framework, its packages, its settings and its scenarios."""

from dataclasses import dataclass, field, replace

# A recording's name, and the script that the model follows for it.
STEP_LIMIT = {"step_limit": "long_loop"}
LOOP_AND_HEALTHY = {"loop": "loop", "healthy": "healthy"}
BASIC_SCENARIOS = LOOP_AND_HEALTHY | {"parallel": "parallel"}
EVERY_SCENARIO = BASIC_SCENARIOS | {name: name for name in ("error_loop", "cached_tokens")} | STEP_LIMIT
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
    # The folder in tests/data.
    collection: str = "recorded"
    # More requirements for single scenarios.
    pins: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def is_node(self) -> bool:
        return self.program.endswith(".ts")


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
LITELLM = Stack(
    "litellm-openinference",
    "agents/litellm_openinference_agent.py",
    ("litellm", "openinference-instrumentation-litellm", *OTEL_PYTHON),
    BASIC_SCENARIOS
    | {f"{name}_async": name for name in BASIC_SCENARIOS}
    | {"loop_no_parent": "loop", "loop_async_no_parent": "loop"},
)
LITELLM_CALLBACK = replace(LITELLM, name="litellm-callback", program="agents/litellm_callback_agent.py")

CLAUDE_LOGS = {
    "CLAUDE_CODE_ENABLE_TELEMETRY": "1",
    "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
    "OTEL_LOGS_EXPORTER": "otlp",
    "OTEL_LOG_TOOL_DETAILS": "1",
}
CLAUDE_SPANS = CLAUDE_LOGS | {"CLAUDE_CODE_ENHANCED_TELEMETRY_BETA": "1", "OTEL_TRACES_EXPORTER": "otlp"}
CLAUDE_SDK = Stack(
    "claude-agent-sdk-logs",
    "agents/claude_sdk_agent.py",
    ("claude-agent-sdk", "opentelemetry-proto"),
    BASIC_SCENARIOS | {"cached_tokens": "cached_tokens"},
    CLAUDE_LOGS,
)
CLAUDE_CODE = replace(
    CLAUDE_SDK,
    name="claude-code-logs",
    program="agents/claude_code_agent.py",
    scenarios={name: f"shell_{name}" for name in BASIC_SCENARIOS},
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
        "vercel-ai",
        "node_agents/vercel7.ts",
        ("ai", "@ai-sdk/openai@>=4", "@ai-sdk/otel", "zod", *OTEL_NODE),
        EVERY_SCENARIO,
    ),
    Stack("vercel-ai-6", "node_agents/vercel6.ts", ("ai@6", "@ai-sdk/openai@3", "zod", *OTEL_NODE), EVERY_SCENARIO),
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
    LITELLM,
    LITELLM_CALLBACK,
    replace(
        LITELLM_CALLBACK,
        name="litellm-callback-own-spans",
        scenarios=BASIC_SCENARIOS | {"loop_async": "loop"},
        env={"USE_OTEL_LITELLM_REQUEST_SPAN": "true"},
    ),
    CLAUDE_SDK,
    replace(CLAUDE_SDK, name="claude-agent-sdk-spans", env=CLAUDE_SPANS),
    CLAUDE_CODE,
    replace(CLAUDE_CODE, name="claude-code-spans", env=CLAUDE_SPANS),
    Stack(
        "langchain-traceloop",
        "agents/langchain_traceloop_agent.py",
        ("langgraph", "langchain", "langchain-openai", "opentelemetry-instrumentation-langchain", *OTEL_PYTHON),
        BASIC_SCENARIOS,
    ),
    Stack(
        "langchain-js",
        "node_agents/langchain.ts",
        (
            "langchain",
            "@langchain/core",
            "@langchain/openai",
            "@arizeai/openinference-instrumentation-langchain",
            "zod",
            *OTEL_NODE,
        ),
        BASIC_SCENARIOS,
    ),
    Stack(
        "mastra",
        "node_agents/mastra.ts",
        ("@mastra/core", "@mastra/observability", "@mastra/otel-exporter", "@ai-sdk/openai", "zod", *OTEL_NODE),
        BASIC_SCENARIOS,
    ),
    Stack(
        "crewai",
        "agents/crewai_agent.py",
        ("crewai", "openinference-instrumentation-crewai", "openinference-instrumentation-openai", *OTEL_PYTHON),
        BASIC_SCENARIOS,
    ),
    Stack(
        "llamaindex",
        "agents/llamaindex_agent.py",
        ("llama-index-core", "llama-index-llms-openai", "openinference-instrumentation-llama-index", *OTEL_PYTHON),
        BASIC_SCENARIOS | {"loop_stream": "loop"},
    ),
    Stack(
        "agno",
        "agents/agno_agent.py",
        ("agno", "openai", "openinference-instrumentation-agno", *OTEL_PYTHON),
        BASIC_SCENARIOS,
    ),
    Stack(
        "dspy",
        "agents/dspy_agent.py",
        ("dspy", "openinference-instrumentation-dspy", *OTEL_PYTHON),
        BASIC_SCENARIOS | {"loop_native": "loop"},
    ),
    Stack(
        "dspy-litellm",
        "agents/dspy_agent.py",
        (
            "dspy",
            "litellm",
            "openinference-instrumentation-dspy",
            "openinference-instrumentation-litellm",
            *OTEL_PYTHON,
        ),
        BASIC_SCENARIOS,
    ),
)
