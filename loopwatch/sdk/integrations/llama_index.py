"""LlamaIndex."""

from loopwatch.sdk.integrations.integration import Integration

LLAMA_INDEX = Integration(
    "LlamaIndex",
    "llama-index-core",
    "llama_index.core",
    "openinference.instrumentation.llama_index:LlamaIndexInstrumentor",
    (
        "llama_index.core.instrumentation.events.llm:LLMChatStartEvent.__init__",
        "llama_index.core.instrumentation.events.llm:LLMCompletionStartEvent.__init__",
    ),
    ("llama_index.llms.",),
)
