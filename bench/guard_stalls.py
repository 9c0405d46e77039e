"""How long the guard stalls the event loop for a large result or large arguments.

Each adapter is called where its framework would call it, so the framework's own work on the result is left out.
python -m bench.guard_stalls [BYTES ...] measures other sizes.
"""

import asyncio
import gc
import json
import random
import secrets
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import agents
from autogen_core.tools import StaticWorkbench, TextResultContent, ToolResult
from autogen_ext.models.replay import ReplayChatCompletionClient
from langchain_core.messages import ToolMessage
from langgraph.prebuilt.tool_node import ToolCallRequest
from pydantic import BaseModel
from pydantic_ai.messages import ToolCallPart

from bench.frameworks import python_source
from bench.measure import show
from loopwatch import Guard, SQLiteLedger, autogen, openai_agents
from loopwatch.langgraph import GraphGuard
from loopwatch.pydantic_ai import GuardCapability

SIZES = (100_000, 1_000_000)  # bytes of JSON, roughly. 50 MB takes about twenty minutes.
TICK = 0.0005  # seconds
TOOL = "create_report"

GuardedCall = Callable[[], Awaitable[object]]


class Row(BaseModel):
    id: int
    name: str
    price: float
    tags: list[str]


class Table(BaseModel):
    rows: list[Row]


def text(size: int) -> str:
    return (python_source() * (size // len(python_source()) + 1))[:size]


def rows(size: int) -> list[dict[str, Any]]:
    return [{"id": n, "name": f"Lamp no. {n}", "price": n / 8, "tags": ["home", "light"]} for n in range(size // 80)]


def nest(size: int) -> Any:
    value: Any = rows(size)
    for level in range(100):
        value = {"level": level, "inside": value}
    return value


SHAPES: dict[str, Callable[[int], Any]] = {
    "text": text,
    "JSON text": lambda size: json.dumps(rows(size)),
    "rows": rows,
    "floats": lambda size: [[random.random() for _ in range(1536)] for _ in range(size // 30_000)],
    "a deep nest": nest,
    "bytes": lambda size: text(size).encode(),
    "a Pydantic model": lambda size: Table.model_validate({"rows": rows(size)}),
}


def new_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def returning(result: Any) -> Callable[..., Awaitable[Any]]:
    async def create_report(*given: Any, **arguments: Any) -> Any:
        return result

    return create_report


async def by_decorator(guard: Guard, arguments: dict[str, Any], result: Any, call_id: str) -> GuardedCall:
    tool = guard.tool(returning(result))  # it sees no call id, so only `once` finds its duplicates
    return lambda: tool(**arguments)


async def in_autogen(guard: Guard, arguments: dict[str, Any], result: Any, call_id: str) -> GuardedCall:
    inner: Any = StaticWorkbench([])
    inner.call_tool = returning(ToolResult(name=TOOL, result=[TextResultContent(content=str(result))]))
    workbench = autogen.guarded(ReplayChatCompletionClient([]), inner, guard)["workbench"]
    return lambda: workbench.call_tool(TOOL, arguments, call_id=call_id)


async def in_langgraph(guard: Guard, arguments: dict[str, Any], result: Any, call_id: str) -> GuardedCall:
    call: Any = {"name": TOOL, "args": arguments, "id": call_id}
    content = result if isinstance(result, str) else json.dumps(result, default=str)
    handler = returning(ToolMessage(content, tool_call_id=call["id"]))
    middleware = GraphGuard(guard).middleware()
    return lambda: middleware.awrap_tool_call(ToolCallRequest(call, None, {"messages": []}, None), handler)


async def in_openai_agents(guard: Guard, arguments: dict[str, Any], result: Any, call_id: str) -> GuardedCall:
    agent = agents.Agent("support", tools=[agents.FunctionTool(TOOL, "", {}, returning(result), False)])
    [tool] = await openai_agents.guarded(agent, guard).get_all_tools(agents.RunContextWrapper(None))
    given = json.dumps(arguments, default=str)
    context = agents.tool_context.ToolContext(None, tool_name=TOOL, tool_call_id=call_id, tool_arguments=given)
    return lambda: tool.on_invoke_tool(context, given)


async def in_pydantic_ai(guard: Guard, arguments: dict[str, Any], result: Any, call_id: str) -> GuardedCall:
    capability, call = GuardCapability(guard), ToolCallPart(TOOL, arguments, call_id)
    return lambda: capability.wrap_tool_execute(None, call=call, tool_def=None, args={}, handler=returning(result))


ADAPTERS = (by_decorator, in_autogen, in_langgraph, in_openai_agents, in_pydantic_ai)


async def longest_stall(call: GuardedCall) -> float:
    """In milliseconds: the most that a timer was late while the call ran."""
    gc.collect()  # or the guard would be blamed for collecting what the benchmark has just built
    work, longest = asyncio.ensure_future(call()), 0.0
    while not work.done():
        began = time.perf_counter()
        await asyncio.sleep(TICK)
        longest = max(longest, time.perf_counter() - began - TICK)
    await work
    return longest * 1000


async def measure(size: int, shapes: Sequence[str], folder: Path) -> None:
    for shape in shapes:
        value = SHAPES[shape](size)
        ledger = SQLiteLedger(folder / "calls.db")
        with_ledger = {"once": {TOOL: ["order"]}, "ledger": ledger, "conversation": "bench"}
        stored_ids = [new_id() for _ in ADAPTERS]
        cases = {
            "result": ({}, {}, value, [new_id() for _ in ADAPTERS]),
            "once, ledger": (with_ledger, {}, value, stored_ids),
            "its duplicate": (with_ledger, {}, value, stored_ids),
            "arguments": ({}, {"data": value}, "Done", [new_id() for _ in ADAPTERS]),
        }
        for case, (settings, arguments, result, call_ids) in cases.items():
            stalls = [
                await longest_stall(await adapter(Guard(**settings), arguments | {"order": call_id}, result, call_id))
                for adapter, call_id in zip(ADAPTERS, call_ids, strict=True)
            ]
            show(f"{size / 1e6:g} MB, {shape}: {case}", " ".join(f"{stall:6.1f}" for stall in stalls))


def run(sizes: Sequence[int] = SIZES, shapes: Sequence[str] = tuple(SHAPES)) -> None:
    gc.freeze()  # the frameworks' modules, which would make each collection take a quarter of a second
    show("the loop's longest stall, in ms", "decorator, AutoGen, LangGraph, OpenAI Agents, Pydantic AI")
    with tempfile.TemporaryDirectory() as folder:
        for size in sizes:
            asyncio.run(measure(size, shapes, Path(folder)))


if __name__ == "__main__":
    run([int(size) for size in sys.argv[1:]] or SIZES)
