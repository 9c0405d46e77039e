"""The Claude Agent SDK, with the tool on an MCP server in this process. Variables turn its telemetry on."""

from claude_agent_sdk import ClaudeAgentOptions, create_sdk_mcp_server, query, tool
from scenario import CLAUDE_MODEL, INSTRUCTIONS, STEP_LIMIT, TASK, lookup_orders, play, tool_calls

TOOL_NAME = "mcp__shop__lookup_orders"


@tool("lookup_orders", "Look up a customer's recent orders.", {"customer": str, "limit": int})
async def lookup_orders_tool(arguments: dict) -> dict:
    result = lookup_orders(**arguments)
    tool_calls[-1]["name"] = TOOL_NAME
    return {"content": [{"type": "text", "text": result}]}


async def run_agent() -> object:
    options = ClaudeAgentOptions(
        model=CLAUDE_MODEL,
        system_prompt=INSTRUCTIONS,
        tools=[],
        mcp_servers={"shop": create_sdk_mcp_server("shop", tools=[lookup_orders_tool])},
        allowed_tools=[TOOL_NAME],
        setting_sources=[],
        max_turns=STEP_LIMIT,
    )
    messages = [message async for message in query(prompt=TASK, options=options)]
    return messages[-1].result


play(None, run_agent)
