"""LangChain and LangGraph."""

import os
from typing import Any

from loopwatch.sdk import private
from loopwatch.sdk.integrations.hidden_spans import HiddenProvider
from loopwatch.sdk.integrations.integration import Integration
from loopwatch.sdk.integrations.repeated_prompts import without_histories


class LangChain(Integration):
    """The integration for LangChain, which LangSmith may already be tracing."""

    def turn_on(self, provider: HiddenProvider, **options: Any) -> None:
        super().turn_on(provider, **options)
        private.shorten_langchain_state(without_histories)

    def traces_itself(self) -> bool:
        def is_set(*names: str) -> bool:
            variables = (f"{prefix}_{name}" for prefix in ("LANGSMITH", "LANGCHAIN") for name in names)
            return any(os.environ.get(variable, "").lower() == "true" for variable in variables)

        return is_set("OTEL_ENABLED", "OTEL_ONLY") and is_set("TRACING", "TRACING_V2")


LANGCHAIN = LangChain(
    "LangChain",
    "langchain-core",
    "langchain_core",
    "openinference.instrumentation.langchain:LangChainInstrumentor",
    tuple(
        f"langchain_core.callbacks.manager:{manager}.{event}"
        for manager in ("CallbackManager", "AsyncCallbackManager")
        for event in ("on_chat_model_start", "on_llm_start")
    ),
    ("langchain_core.language_models.", "langchain_openai.chat_models.", "langchain_anthropic.chat_models"),
)
