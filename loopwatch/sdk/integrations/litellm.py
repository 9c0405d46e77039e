"""LiteLLM."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from loopwatch.sdk import private
from loopwatch.sdk.integrations.callers import calling_span
from loopwatch.sdk.integrations.hidden_spans import HiddenProvider, current_call_span
from loopwatch.sdk.integrations.integration import Integration, wrap_on_import
from loopwatch_collector.extract.dialects.signs import CACHE_HIT
from loopwatch_collector.internal_errors import report_internal_error

FUNCTIONS = (
    *("completion", "acompletion", "completion_with_retries", "responses", "aresponses"),
    *("embedding", "aembedding", "image_generation", "aimage_generation"),
)


class LiteLLM(Integration):
    """The integration for LiteLLM, whose own OpenTelemetry callback may already be on."""

    def traces_itself(self) -> bool:
        library = vars(sys.modules[self.module])
        callbacks = [*library.get("callbacks", ()), *library.get("success_callback", ())]
        return any(callback == "otel" or type(callback).__name__ == "OpenTelemetry" for callback in callbacks)

    def turn_on(self, provider: HiddenProvider, **options: Any) -> None:
        with imported_names_follow():
            super().turn_on(provider, **options)

    def turn_off(self) -> None:
        with imported_names_follow():
            super().turn_off()


@contextmanager
def imported_names_follow() -> Iterator[None]:
    """Replacing the module's functions would otherwise miss an earlier `from litellm import …`."""
    library = vars(sys.modules["litellm"])
    before = {name: library[name] for name in FUNCTIONS if name in library}
    yield
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and name.partition(".")[0] != "litellm":
            names = vars(module)
            names.update({key: library[key] for key, old in before.items() if names.get(key) is old})


def watch_cache() -> None:
    """Marks the spans of answers from LiteLLM's cache, which its instrumentor doesn't tell from paid ones."""
    wrap_on_import(private.LITELLM_CACHE_HIT, _mark_cache_hit)


def _mark_cache_hit(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    try:
        if span := current_call_span("model") or calling_span():
            span.set_attribute(CACHE_HIT, True)
    except Exception:
        report_internal_error("mark an answer from LiteLLM's cache")
    return wrapped(*args, **kwargs)


LITELLM = LiteLLM(
    "LiteLLM",
    "litellm",
    "litellm",
    "openinference.instrumentation.litellm:LiteLLMInstrumentor",
    ("litellm.litellm_core_utils.litellm_logging:Logging.pre_call",),
    ("litellm.",),
    is_client=True,
)
