"""The OpenAI and Anthropic clients."""

from loopwatch.sdk.integrations.integration import Integration


def _methods(module: str, kind: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{module}:{prefix}{kind}.{name}" for prefix in ("", "Async") for name in names)


OPENAI = Integration(
    "the OpenAI client",
    "openai",
    "openai",
    "openinference.instrumentation.openai:OpenAIInstrumentor",
    _methods("openai.resources.chat.completions", "Completions", "create", "parse")
    + _methods("openai.resources.responses", "Responses", "create", "parse"),
    is_client=True,
    request_methods=_methods("openai", "OpenAI", "request"),
)
ANTHROPIC = Integration(
    "the Anthropic client",
    "anthropic",
    "anthropic",
    "openinference.instrumentation.anthropic:AnthropicInstrumentor",
    _methods("anthropic.resources.messages", "Messages", "create", "stream", "parse")
    + _methods("anthropic.resources.beta.messages", "Messages", "create", "stream", "parse"),
    is_client=True,
    request_methods=_methods("anthropic.resources.messages", "Messages", "create")
    + _methods("anthropic.resources.beta.messages", "Messages", "create"),
)
