"""Detects that the application hides content from some instrumentor. Spans that Loopwatch turns on then send facts
only."""

import dataclasses
import functools
import gc
import os
from types import ModuleType
from typing import Any

import wrapt
from opentelemetry.sdk.resources import Resource

from loopwatch_collector.extract.dialects.genai import CAPTURE
from loopwatch_collector.internal_errors import report_internal_error

SWITCHES = ("TRACELOOP_TRACE_CONTENT", CAPTURE)
OFF = ("false", "no_content", "0")
# As fields of OpenInference's `TraceConfig`. Each is also a variable, such as OPENINFERENCE_HIDE_INPUTS.
HIDES_MESSAGES = (
    *("hide_inputs", "hide_input_messages", "hide_input_text", "hide_prompts"),
    *("hide_outputs", "hide_output_messages", "hide_output_text", "hide_choices"),
)
HIDES_CONTENT = (
    *HIDES_MESSAGES,
    *("hide_input_images", "hide_embeddings_text", "hide_retrieval_documents"),
    *("hide_llm_tools", "hide_llm_invocation_parameters"),
)
_VARIABLES = (
    *(f"OPENINFERENCE_{name.upper()}" for name in HIDES_CONTENT),
    *("LANGSMITH_HIDE_INPUTS", "LANGSMITH_HIDE_OUTPUTS"),
)
# How the attributes of a message's own text and tool calls end, as opposed to those of its images and documents.
TEXT_FIELDS = (
    *("message.role", "message.content", "message.name", "message.tool_call_id"),
    *("tool_call.id", "tool_call.function.name", "tool_call.function.arguments"),
)
# AutoGen traces to any global provider, also one that `instrument()` made, and has no setting for content.
AUTOGEN_SCOPES = ("autogen", "loopwatch.autogen")

_has_hiding_config = False


class HiddenResource(Resource):
    """A copy of the application's resource. Its class marks the spans that Loopwatch has turned on."""


def is_content_hidden() -> bool:
    """The variables are read each time, since a `.env` file may be loaded after `instrument()`."""
    return (
        _has_hiding_config
        or any(os.environ.get(name, "").strip().lower() in OFF for name in SWITCHES)
        or any(os.environ.get(name, "").strip().lower() == "true" for name in _VARIABLES)
    )


def is_traced_by_loopwatch(span: Any) -> bool:
    scope = span.instrumentation_scope
    return isinstance(span.resource, HiddenResource) or (scope is not None and scope.name.startswith(AUTOGEN_SCOPES))


def config_that_shows_messages() -> Any:
    """A config for OpenInference's instrumentors. Its variables would hide the text that facts are made from."""
    from openinference.instrumentation import TraceConfig

    class ShowingConfig(TraceConfig):
        @functools.wraps(TraceConfig.mask)  # OpenInference reads the signature
        def mask(self, key: str, value: Any, **options: Any) -> Any:
            """The original tries some twenty rules on each of a prompt's hundreds of attributes."""
            is_prompt_text = type(value) is str and key.startswith("llm.input_messages.") and key.endswith(TEXT_FIELDS)
            if is_prompt_text and not (self.hide_inputs or self.hide_input_messages or self.hide_input_text):
                return value
            return super().mask(key, value, **options)

    shown: dict[str, Any] = {
        field.name: False for field in dataclasses.fields(TraceConfig) if field.name in HIDES_MESSAGES
    }
    return ShowingConfig(**shown)


@functools.cache
def watch_trace_configs() -> None:
    wrapt.register_post_import_hook(_watch, "openinference.instrumentation.config")


def _watch(module: ModuleType) -> None:
    try:
        wrapt.wrap_function_wrapper(module, "TraceConfig.__post_init__", _note_new)
        # Instrumentors and providers keep their config in many places, and some were set up before Loopwatch.
        for referrer in gc.get_referrers(module.TraceConfig):
            if type(referrer) is module.TraceConfig:
                _note(referrer)
    except Exception:
        report_internal_error("read OpenInference's settings")


def _note_new(finish: Any, config: Any, args: Any, kwargs: Any) -> None:
    finish(*args, **kwargs)
    _note(config)


def _note(config: Any) -> None:
    global _has_hiding_config
    _has_hiding_config |= any(getattr(config, name, None) for name in HIDES_CONTENT)
