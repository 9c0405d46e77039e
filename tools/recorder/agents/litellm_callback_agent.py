"""A LiteLLM loop under LiteLLM's own OpenTelemetry callback."""

import litellm
from litellm_loop import run_agent
from plain_otlp import set_global_otlp_tracer_provider
from scenario import play


def set_up_telemetry() -> None:
    set_global_otlp_tracer_provider()
    litellm.callbacks = ["otel"]


play(set_up_telemetry, run_agent)
