"""What every Python agent shares: its task, its tool, and its report to the recorder."""

import asyncio
import inspect
import json
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

STACK = os.environ["RECORDER_STACK"]
SCENARIO = os.environ["RECORDER_SCENARIO"]
STEP_LIMIT = int(os.environ["RECORDER_STEP_LIMIT"])
AGENT_NAME = "support"
MODEL = "gpt-4o-mini"
CLAUDE_MODEL = "claude-haiku-4-5"
MODEL_URL = os.environ["OPENAI_BASE_URL"]
INSTRUCTIONS = "You help customers with their orders."
TASK = "Where is my order?"

tool_calls: list[dict[str, object]] = []


def lookup_orders(customer: str, limit: int) -> str:
    """Look up a customer's recent orders.

    Args:
        customer: The customer's email address.
        limit: The most orders to return.
    """
    tool_calls.append({"name": "lookup_orders", "arguments": {"customer": customer, "limit": limit}})
    if customer.startswith("broken"):
        raise RuntimeError("order service unavailable")
    return f"no orders for {customer}"


def check_stock(sku: str, warehouse: str) -> str:
    """Count an item in a warehouse."""
    tool_calls.append({"name": "check_stock", "arguments": {"sku": sku, "warehouse": warehouse}})
    return f"{sku} is out of stock"


TOOLS = [lookup_orders, check_stock] if SCENARIO == "pingpong" else [lookup_orders]


def play(set_up_telemetry: Callable[[], None] | None, run_agent: Callable[[], Awaitable[object]]) -> None:
    """Run the agent and write its report. The SDK flushes the spans when the process exits."""

    async def outcome() -> dict[str, str]:
        try:
            return {"returned": str(await run_agent())}
        except Exception as error:  # Several frameworks raise at their limit.
            return {"raised": type(error).__name__, "message": str(error)}

    setup = []
    if set_up_telemetry:
        set_up_telemetry()
        setup = [line.strip() for line in inspect.getsource(set_up_telemetry).splitlines()[1:]]
    report = {"setup": setup, "outcome": asyncio.run(outcome()), "tool_calls": tool_calls}
    Path(os.environ["RECORDER_REPORT"]).write_text(json.dumps(report))
