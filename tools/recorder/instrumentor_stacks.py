"""Four frameworks under each of their instrumentors. tests/data/expected.json holds the answers for these."""

from dataclasses import replace

from stacks import BASIC_SCENARIOS, CAPTURE_CONTENT, LOOP_AND_HEALTHY, OTEL_PYTHON, Stack


def scripts(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def loops(*variants: str) -> dict[str, str]:
    return {f"loop_{variant}": "loop" for variant in variants}


def recordings(name: str, program: str, packages: tuple[str, ...], scenarios: dict[str, str]) -> Stack:
    return Stack(name, f"agents/{program}.py", (*packages, *OTEL_PYTHON), scenarios, collection="recordings")


def autogen(name: str, instrumentors: tuple[str, ...], scenarios: dict[str, str]) -> Stack:
    packages = ("autogen-agentchat", "autogen-ext[openai]", *instrumentors)
    return recordings(f"autogen-{name}", "autogen_variants_agent", packages, scenarios)


CACHED = scripts("cached_tokens")
COMMON = BASIC_SCENARIOS | scripts("dup_id", "error_loop", "pingpong")
AUTOGEN_COMMON = COMMON | scripts("replay") | loops("stream", "stream_usage")
AUTOGEN_BARE = AUTOGEN_COMMON | CACHED | loops("team") | {"replay_cached": "replay"}
AUTOGEN_EVERY = (
    AUTOGEN_BARE
    | loops("no_parent", "on_messages", "team_turns", "team_turns_no_parent")
    | scripts("bad_json_loop", "dup_id_diff_args", "long_loop", "reused_id", "unknown_tool_loop")
    | {"long_loop_sdk145": "long_loop"}
)
STREAM_AND_RAISE = COMMON | CACHED | loops("stream") | {"error_raise": "error_loop"}

OPENINFERENCE = "openinference-instrumentation-openai"
GENAI = "opentelemetry-instrumentation-genai-openai"
LANGGRAPH = ("langgraph", "langchain", "langchain-openai", "openinference-instrumentation-langchain")
PYDANTIC_AI = ("pydantic-ai-slim[openai]",)
OTEL_GENAI = autogen("otel-genai", (GENAI,), AUTOGEN_COMMON | CACHED)
# It needs the older GenAI utilities, and imports httpx without requiring it.
OTEL_V2 = autogen(
    "otel-v2", ("opentelemetry-instrumentation-openai-v2", "opentelemetry-util-genai==0.4b0", "httpx"), AUTOGEN_COMMON
)

INSTRUMENTOR_STACKS = (
    autogen("bare", (), AUTOGEN_BARE),
    # SDK 1.45 drops a full span's oldest attributes, and later versions the newest.
    replace(
        autogen("openinference", (OPENINFERENCE,), AUTOGEN_EVERY),
        pins={"long_loop_sdk145": ("opentelemetry-sdk<1.46",)},
    ),
    autogen(
        "openinference-agentchat",
        ("openinference-instrumentation-autogen-agentchat",),
        BASIC_SCENARIOS | scripts("dup_id"),
    ),
    autogen(
        "openinference-anthropic",
        ("anthropic<1", "openinference-instrumentation-anthropic<2"),
        BASIC_SCENARIOS | CACHED,
    ),
    autogen("double", (OPENINFERENCE, GENAI), LOOP_AND_HEALTHY | loops("stream_usage")),
    autogen("traceloop", ("opentelemetry-instrumentation-openai",), AUTOGEN_COMMON | CACHED),
    OTEL_GENAI,
    replace(
        OTEL_GENAI, name="autogen-otel-genai-content", scenarios=AUTOGEN_COMMON, env={CAPTURE_CONTENT: "span_only"}
    ),
    replace(
        OTEL_GENAI, name="autogen-otel-genai-events", scenarios=BASIC_SCENARIOS, env={CAPTURE_CONTENT: "event_only"}
    ),
    OTEL_V2,
    replace(OTEL_V2, name="autogen-otel-v2-events", env={CAPTURE_CONTENT: "true"}),
    replace(
        OTEL_V2,
        name="autogen-otel-v2-content",
        scenarios=BASIC_SCENARIOS,
        env={CAPTURE_CONTENT: "span_only", "OTEL_SEMCONV_STABILITY_OPT_IN": "gen_ai_latest_experimental"},
    ),
    recordings("langgraph-openinference", "langgraph_variants_agent", LANGGRAPH, STREAM_AND_RAISE),
    recordings("langgraph-double", "langgraph_variants_agent", (*LANGGRAPH, OPENINFERENCE), LOOP_AND_HEALTHY),
    recordings("pydantic-ai", "pydantic_variants_agent", PYDANTIC_AI, STREAM_AND_RAISE),
    recordings("pydantic-ai-double", "pydantic_variants_agent", (*PYDANTIC_AI, OPENINFERENCE), LOOP_AND_HEALTHY),
    recordings(
        "openai-agents-openinference",
        "openai_agent",
        ("openai-agents", "openinference-instrumentation-openai-agents"),
        COMMON | CACHED | loops("chat"),
    ),
)
