"""DSPy's ReAct under OpenInference. By default its model writes tool calls as text."""

import dspy
from openinference.instrumentation.dspy import DSPyInstrumentor
from plain_otlp import set_global_otlp_tracer_provider
from scenario import MODEL, MODEL_URL, SCENARIO, STEP_LIMIT, TASK, lookup_orders, play


def set_up_telemetry() -> None:
    set_global_otlp_tracer_provider()
    DSPyInstrumentor().instrument()


async def run_agent() -> object:
    adapter = dspy.ChatAdapter(use_native_function_calling="native" in SCENARIO)
    dspy.configure(lm=dspy.LM(f"openai/{MODEL}", api_base=MODEL_URL), adapter=adapter)
    return dspy.ReAct("question -> answer", tools=[lookup_orders], max_iters=STEP_LIMIT)(question=TASK).answer


play(set_up_telemetry, run_agent)
