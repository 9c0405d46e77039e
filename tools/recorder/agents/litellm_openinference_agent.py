"""A LiteLLM loop under OpenInference."""

from litellm_loop import run_agent
from openinference.instrumentation.litellm import LiteLLMInstrumentor
from plain_otlp import set_global_otlp_tracer_provider
from scenario import play


def set_up_telemetry() -> None:
    set_global_otlp_tracer_provider()
    LiteLLMInstrumentor().instrument()


play(set_up_telemetry, run_agent)
