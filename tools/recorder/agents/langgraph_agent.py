"""A LangChain agent under OpenInference."""

from langchain_loop import run_agent
from openinference.instrumentation.langchain import LangChainInstrumentor
from plain_otlp import set_global_otlp_tracer_provider
from scenario import play


def set_up_telemetry() -> None:
    set_global_otlp_tracer_provider()
    LangChainInstrumentor().instrument()


play(set_up_telemetry, run_agent)
