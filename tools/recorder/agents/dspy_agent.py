"""DSPy's ReAct under OpenInference. By default its model writes tool calls as text."""

import dspy
from installed_instrumentors import turn_on_installed_instrumentors
from scenario import MODEL, MODEL_URL, SCENARIO, STACK, STEP_LIMIT, TASK, lookup_orders, play


async def run_agent() -> object:
    adapter = dspy.ChatAdapter(use_native_function_calling="native" in SCENARIO)
    engine = "litellm" if STACK.endswith("litellm") else "auto"
    dspy.configure(lm=dspy.LM(f"openai/{MODEL}", api_base=MODEL_URL, engine=engine), adapter=adapter)
    return dspy.ReAct("question -> answer", tools=[lookup_orders], max_iters=STEP_LIMIT)(question=TASK).answer


play(turn_on_installed_instrumentors, run_agent)
