"""A LangChain agent under Traceloop's instrumentor."""

from langchain_loop import run_agent
from opentelemetry.instrumentation.langchain import LangchainInstrumentor
from plain_otlp import set_global_otlp_tracer_provider
from scenario import play


def set_up_telemetry() -> None:
    set_global_otlp_tracer_provider()
    LangchainInstrumentor().instrument()


play(set_up_telemetry, run_agent)
